"""Bit-packing helpers for the fields of ggml's blocks. Each tensor here has one row per block."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.format import Grid

Unpacked = tuple[Tensor, Grid]
"""The integer codes of some blocks, and their scales."""


class BlockCodec(NamedTuple):
    pack: Callable[[Tensor, Grid], list[Tensor]]
    """Packs codes and scales into a block's fields, in stored order."""
    unpack: Callable[[Tensor], Unpacked]


def pack_bits(codes: Tensor, bits: int, run: int) -> Tensor:
    """Packs `bits`-wide codes into bytes. Consecutive runs share `run` bytes, with the first in the lowest bits."""
    layers = codes.reshape(len(codes), -1, 8 // bits, run).unbind(2)
    result = layers[0].clone()
    for index, layer in enumerate(layers[1:], 1):
        result.add_(layer, alpha=1 << index * bits)  # torch's shifts are several times slower on short runs
    return result.flatten(1)


def unpack_bits(packed: Tensor, bits: int, run: int) -> Tensor:
    runs = packed.reshape(len(packed), -1, run)
    # Shifting a contiguous copy and then interleaving is much faster than shifting short strided runs.
    whole = runs.contiguous()
    return torch.stack([whole >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def as_halves(pairs: Tensor) -> Tensor:
    return pairs.flatten().clone().view(torch.float16)[:, None]


def signs_of(values: Tensor) -> Tensor:
    return torch.ones_like(values).copysign(values)
