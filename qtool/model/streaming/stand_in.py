"""Replaces a model's matrices with random ones of low rank, so that its code can be tested without reading them."""

from functools import partial

import torch
from torch import Tensor, nn

from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

_RANK = 32


def with_stand_ins(runnable: Skeleton, weights: Weights) -> Weights:
    """Returns weights whose matrices are random views that take no memory. Changes the model's linear layers."""
    model = runnable.model
    keys = {layer.weight_key for layer in runnable.layers.values()}
    for layer in runnable.layers.values():
        if type(module := model.get_submodule(layer.name)) is nn.Linear:
            vars(module)["forward"] = partial(_low_rank_product, module)

    def read(key: str) -> Tensor:
        if key not in keys:
            return weights(key)
        shape = runnable.shapes[key]
        values = torch.randn(sum(shape), generator=torch.Generator().manual_seed(0)) / shape[-1] ** 0.5
        return values.to(model.device, model.dtype).as_strided(shape, [1] * len(shape))

    return read


def _low_rank_product(layer: nn.Linear, input: Tensor) -> Tensor:
    rank = min(_RANK, *layer.weight.shape)
    narrow = nn.functional.linear(input, layer.weight[:rank].contiguous()) * (layer.in_features / rank) ** 0.5
    return nn.functional.linear(narrow, layer.weight[:, :rank].contiguous(), layer.bias)
