"""Speeds up an evaluation's linear layers, with bf16 products and shared prefixes. All else stays in fp32."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from qtool.common.devices import calibration_dtype
from qtool.model.block import Block
from qtool.model.intercept import replaced_forwards
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written

_LEAST_WIDTH = 512  # a narrower layer, such as a router, gains little from bf16
_MOST_BITS = 4


class SharedPrefixes(NamedTuple):
    """The distinct prefixes in a batch. A causal model computes the same values wherever a prefix recurs."""

    distinct: Tensor
    """The index of one token that ends each distinct prefix, counted across the rows."""
    sources: Tensor
    """For each token, as [rows, length], the entry of `distinct` that has its values."""

    @classmethod
    def of(cls, rows: Sequence[list[int]]) -> Self:
        """Finds the prefixes of sequences that are padded on the right. The padding takes any values."""
        length = max(map(len, rows))
        nodes: dict[tuple[int, int], int] = {}
        distinct: list[int] = []
        sources = []
        for row, ids in enumerate(rows):
            path = [-1]
            for place, token in enumerate(ids):
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
                if len(nodes) > len(distinct):
                    distinct.append(row * length + place)
            sources.append(path[1:] + path[-1:] * (length - len(ids)))
        return cls(torch.tensor(distinct), torch.tensor(sources))


def product_dtype(models: Sequence[Written[Skeleton]], device: torch.device) -> torch.dtype:
    """Returns bf16 if the device has it and every model's rounding errors dwarf bf16's, and otherwise fp32."""
    return calibration_dtype(device) if all(map(_is_coarse, models)) else torch.float32


def _is_coarse(written: Written[Skeleton]) -> bool:
    """True if most weights of the blocks are in wide layers of few bits, and no activation is quantized."""
    skeleton = written.outline
    inside = skeleton.shapes.keys() - skeleton.outer_keys
    sizes = {key: torch.Size(skeleton.shapes[key]).numel() for key in inside}
    few_bits = (layer for layer, format in written.packed.values() if format.bits <= _MOST_BITS)
    wide = (layer for layer in few_bits if min(layer.rows, layer.columns) >= _LEAST_WIDTH)
    return not skeleton.serving and 2 * sum(sizes.get(layer.weight_key, 0) for layer in wide) > sum(sizes.values())


def cheaper_products(block: Block, dtype: torch.dtype, shared: SharedPrefixes | None) -> AbstractContextManager[None]:
    """Returns a context in which a block's wide linear layers multiply in `dtype`, and all compute a prefix once."""
    layers = (module for module in block.module.modules() if type(module) is nn.Linear)
    return replaced_forwards({layer: partial(_product, layer, dtype, shared) for layer in layers})


def _product(layer: nn.Linear, dtype: torch.dtype, shared: SharedPrefixes | None, input: Tensor) -> Tensor:
    # In a square batch, a model that puts the position first would go unnoticed.
    if shared and input.shape[:-1] == shared.sources.shape and len(input) != input.shape[1]:
        rows = input.flatten(0, 1).index_select(0, shared.distinct.to(input.device))
        return nn.functional.embedding(shared.sources.to(input.device), _product(layer, dtype, None, rows))
    if dtype == input.dtype or min(layer.weight.shape) < _LEAST_WIDTH:
        return nn.functional.linear(input, layer.weight, layer.bias)
    output = nn.functional.linear(input.to(dtype), layer.weight.to(dtype)).to(input.dtype)
    return output if layer.bias is None else output.add_(layer.bias)
