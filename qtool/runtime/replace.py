"""Builds the packed module that replaces a float one."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.numeric.packed import Packed
from qtool.runtime.embedding import PackedEmbedding, PackedEmbeddingBag, Pooling
from qtool.runtime.linear import PackedLinear, TiedHead
from qtool.runtime.weight import PackedWeight

_STOCK_FORWARDS = (nn.Linear.forward, nn.Embedding.forward, nn.EmbeddingBag.forward)


def packed_module(module: Any, layer: Layer, packed: Packed, dtype: torch.dtype, bias: Tensor | None) -> nn.Module:
    replacement: nn.Module
    if _has_own_behaviour(module, layer):
        replacement = _with_packed_weight(module, PackedWeight(packed, layer, dtype), bias)
    elif isinstance(module, nn.EmbeddingBag):
        pooling = Pooling(module.mode, module.include_last_offset)
        replacement = PackedEmbeddingBag(packed, layer, dtype, module.padding_idx, pooling)
    elif isinstance(module, nn.Embedding):
        replacement = PackedEmbedding(packed, layer, dtype, module.padding_idx)
    else:
        replacement = PackedLinear(packed, layer, dtype, bias)
    return replacement.train(module.training)


def tied_head(table: nn.Module, bias: Tensor | None) -> TiedHead:
    """Returns an output head that is tied to an embedding that `packed_module` replaced."""
    return TiedHead(next(module for module in table.modules() if isinstance(module, PackedWeight)), bias)


def _has_own_behaviour(module: nn.Module, layer: Layer) -> bool:
    """Returns whether a module has a custom forward, hooks or extra state, which swapping it out would lose."""
    stock = layer.transposed or type(module).forward in _STOCK_FORWARDS
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not stock or bool(hooked) or bool(set(module.state_dict()) - {"weight", "bias"})


def _with_packed_weight(module: Any, weight: PackedWeight, bias: Tensor | None) -> nn.Module:
    """Returns a copy of a module that runs its own code, and dequantizes its whole weight on every use."""
    kept = copy.deepcopy(module, {id(module.weight): None})
    del kept._parameters["weight"]
    kept.packed_weight = weight
    if bias is not None:
        kept.bias = nn.Parameter(bias.detach(), requires_grad=False)
    kept.__class__ = _reading_packed_weight(module.__class__)
    return kept


@cache
def _reading_packed_weight(base: type) -> type:
    return type(f"Packed{base.__name__}", (base,), {"weight": property(lambda self: self.packed_weight.weight)})


def forbid_saving(model: nn.Module) -> None:
    """Makes `save_pretrained` raise an error. It would write packed buffers under a config that says float."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            module.save_pretrained = _refuse_to_save  # type: ignore[assignment]


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise InputError(
        "save_pretrained cannot write a model with packed weights: no loader would read them. "
        "Copy the folder that it was loaded from, or write one from the float model with qtool.quantize."
    )
