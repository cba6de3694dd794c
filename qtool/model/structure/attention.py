"""Finds the attention modules whose KV cache qtool can quantize as a loader would."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from qtool.model.layers import is_within
from qtool.model.serving import cache_keyword
from qtool.model.structure.running_shape import running_shape
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.cache_formats import CacheFormat


def caching_attention(skeleton: Skeleton) -> dict[str, Any]:
    """Returns, by name, the language model's attention modules that only add their keys and values to the cache."""
    projections = (key.rsplit(".", 2) for key in skeleton.text_keys if key.count(".") > 1)
    names = (name for name, projection, _ in projections if projection in ("k_proj", "qkv_proj"))
    inside = (name for name in names if any(is_within(name, block) for block in skeleton.blocks))
    modules = {name: skeleton.model.get_submodule(name) for name in inside}
    return {name: module for name, module in modules.items() if _only_updates_its_cache(module)}


def cache_objection(skeleton: Skeleton, format: CacheFormat) -> str | None:
    """Returns why this model's KV cache cannot be given that type, or None."""
    layers = running_shape(skeleton).attention if skeleton.continues_text else []
    modules = caching_attention(skeleton)
    if not layers:
        return "the model has no KV cache"
    if any(layer.latent_width for layer in layers):
        return "the model uses MLA, whose compressed cache qtool cannot evaluate quantized"
    if len(modules) != len(layers):
        return "qtool cannot reach this architecture's keys and values to evaluate that"
    for module in modules.values():
        for head_size in (getattr(module, "head_dim", 1), getattr(module, "v_head_dim", 0)):
            if head_size % format.group_size:
                return f"its groups of {format.group_size} do not divide the head size, {head_size}"
    return None


def _only_updates_its_cache(module: nn.Module) -> bool:
    keyword = cache_keyword(module)
    return keyword is not None and _attributes_read(type(module).forward, keyword) - {"get_seq_length"} == {"update"}


@cache
def _attributes_read(forward: Callable[..., Any], argument: str) -> set[str]:
    """Returns the attributes of an argument that a forward method names. A plan cannot run the model to see them."""
    return set(re.findall(rf"\b{argument}\.(\w+)", inspect.getsource(forward)))
