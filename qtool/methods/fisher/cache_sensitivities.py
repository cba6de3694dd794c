"""Estimates the KL that each quantized KV cache type adds, during a backward pass.

With g the gradient of a Fisher probe at one head's key or value, and e its rounding error, the KL is half of (g · e)².
The errors of different tokens and heads are taken to be independent.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from qtool.methods.statistics.model_statistics import ModelStatistics
from qtool.model.block import Block
from qtool.model.layers import is_within
from qtool.model.serving import filter_cache
from qtool.model.structure.attention import cache_objection, caching_attention
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.cache_formats import CacheFormat


class CacheProbe:
    """Watches the gradients at every attention layer's keys and values, for those `formats` that suit a model."""

    def __init__(self, skeleton: Skeleton, tokens: int, formats: Iterable[CacheFormat]) -> None:
        formats = (format for format in formats if not cache_objection(skeleton, format))
        self._sums = {format: torch.zeros(1, device=skeleton.model.device) for format in formats}
        self._modules = caching_attention(skeleton) if self._sums else {}
        self._tokens = tokens

    def watch(self, block: Block, hooks: ExitStack) -> None:
        for name, module in self._modules.items():
            if is_within(name, block.name):
                hooks.enter_context(filter_cache(module, self._on_update))

    def finish(self, statistics: ModelStatistics) -> None:
        for format, total in self._sums.items():
            statistics.add_sensitivity(_name(format), total.cpu() / (2 * self._tokens))

    def _on_update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for heads in (keys, values):
            if heads.requires_grad:
                heads.register_hook(partial(self._add, heads.detach(), heads is keys))
        return keys, values

    def _add(self, heads: Tensor, are_keys: bool, gradient: Tensor) -> None:
        exact = heads.float()
        for format, total in self._sums.items():
            errors = format.rounded(exact, are_keys=are_keys).sub_(exact)
            total += errors.mul_(gradient).sum(-1).square_().sum()


def measured_cache_kl(statistics: ModelStatistics, format: CacheFormat) -> float | None:
    """Returns the KL that a cache type is predicted to add, or None if the model gave no gradients."""
    found = statistics.sensitivity(_name(format), torch.device("cpu"))
    return None if found is None else float(found.sum())


def _name(format: CacheFormat) -> str:
    return f"kv_cache.{format.loader}.{format.name}"
