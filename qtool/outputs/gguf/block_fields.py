"""The pieces that ggml's blocks are made of. Each tensor has a row for each block."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.format import Grid

Blocked = tuple[Tensor, Grid]
"""Codes and a grid."""


class BlockCodec(NamedTuple):
    pack: Callable[[Tensor, Grid], list[Tensor]]
    """Gives a block's fields, in stored order."""
    unpack: Callable[[Tensor], Blocked]


def stacked(codes: Tensor, bits: int, run: int) -> Tensor:
    """Runs of codes laid over each other, the first in the lowest bits of `run` bytes."""
    layers = codes.reshape(len(codes), -1, 8 // bits, run).unbind(2)
    result = layers[0].clone()
    for place, layer in enumerate(layers[1:], 1):
        result |= layer << place * bits
    return result.flatten(1)


def unstacked(packed: Tensor, bits: int, run: int) -> Tensor:
    runs = packed.reshape(len(packed), -1, run)
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def as_halves(pairs: Tensor) -> Tensor:
    return pairs.flatten().clone().view(torch.float16)[:, None]


def signs_of(values: Tensor) -> Tensor:
    return torch.ones_like(values).copysign(values)
