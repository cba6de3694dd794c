"""Finds the parts of a transformers model that stay float, whatever the recipe says."""

import math
from typing import TYPE_CHECKING

from qtool.common.errors import abridged
from qtool.common.patterns import matches
from qtool.model.experts import routers
from qtool.numeric.format import GROUP_SIZES
from qtool.storage.model_config import ModelConfig

if TYPE_CHECKING:
    from qtool.model.structure.skeleton import Skeleton

_SHARE_WORTH_A_NOTE = 0.1


def barred_layers(skeleton: "Skeleton") -> dict[str, str]:
    """Returns the layers that must not be quantized, each with the reason."""
    in_fp32 = skeleton.model._keep_in_fp32_modules or ()
    tied = {key for pair in skeleton.model.all_tied_weights_keys.items() for key in pair}
    outer = set(skeleton.outer_keys)
    router_names = routers(skeleton.model, skeleton.layers.__contains__)
    barred = dict.fromkeys(router_names, "a router, whose choices must not move")
    for name, layer in skeleton.layers.items():
        if layer.kind == "linear" and layer.weight_key in outer:
            barred[name] = "outside the decoder's blocks" if skeleton.continues_text else "outside the blocks"
        elif layer.kind == "head" and layer.weight_key in tied:
            barred[name] = "tied to the embedding"
        elif layer.kind == "linear" and layer.weight_key in tied:
            barred[name] = "shared between layers"
        elif layer.kind == "linear" and layer.columns < GROUP_SIZES[-1]:
            barred[name] = "narrower than a group"
        elif any(matches(pattern, name) for pattern in in_fp32):
            barred[name] = "the architecture keeps it in fp32"
    return barred


def notes_on_missing_towers(skeleton: "Skeleton", stored_config: ModelConfig) -> list[str]:
    """Returns a warning where the config has a vision tower, and the checkpoint only the language model."""
    if not (skeleton.continues_text and stored_config.get("vision_config")) or skeleton.towers:
        return []
    return ["The config has a vision tower, but the checkpoint has no weights for it, so this is a text model."]


def notes_on_float_tensors(skeleton: "Skeleton") -> list[str]:
    """Returns a warning if much of the blocks' weight is in layers that stay float, such as convolutions."""
    weights = {layer.weight_key for layer in skeleton.layers.values()}
    outer = set(skeleton.outer_keys)
    sizes = {key: math.prod(shape) for key, shape in skeleton.shapes.items() if key not in outer}
    others = [key for key in sizes if key not in weights and len(skeleton.shapes[key]) > 1]
    share = sum(sizes[key] for key in others) / max(sum(sizes.values()), 1)
    if share <= _SHARE_WORTH_A_NOTE:
        return []
    return [f"{share:.0%} of the blocks' weight stays float, as it is in no linear layer: {abridged(others)}."]
