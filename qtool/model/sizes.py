"""The figures of a model that decide how much memory work on it takes."""

import math
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import torch

from qtool.model.layers import Layer, is_within
from qtool.model.outline import Outline

ROUNDING_BYTES = 16
"""For each weight of the matrix being rounded."""
_COPIES_IN_A_STREAM = 3
"""The embeddings, and a block's inputs and outputs."""


class Memory(NamedTuple):
    """In bytes."""

    working: int
    stored: int = 0
    """Activations, which can go to disk."""


@dataclass(frozen=True)
class Sizes:
    layers: list[Layer]
    """Of the largest block, with one expert standing for all: they are rounded one at a time."""
    block_weights: int
    table_weights: int
    """Of the largest tensor outside the blocks."""
    stored_dtype: torch.dtype
    batch_tokens: int = 0
    total_tokens: int = 0
    compute_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, outline: Outline, stored_dtype: torch.dtype) -> "Sizes":
        weights = {key: math.prod(shape) for key, shape in outline.shapes.items()}
        by_block = {name: sum(weights.get(key, 0) for key in outline.keys_of(name)) for name in outline.blocks}
        largest = max(by_block, key=by_block.__getitem__)
        layers = [layer for layer in outline.layers.values() if is_within(layer.name, largest) and not layer.is_repeat]
        table = max(weights.get(key, 0) for key in outline.outer_keys or weights)
        return cls(layers, by_block[largest], table, stored_dtype)

    @property
    def hidden_size(self) -> int:
        return median_low([layer.columns for layer in self.layers] or [0])

    @property
    def most_inputs(self) -> int:
        return max((layer.columns for layer in self.layers), default=0)

    @property
    def widest(self) -> int:
        return max((max(layer.rows, layer.columns) for layer in self.layers), default=0)

    @property
    def rounding_bytes(self) -> int:
        """The block as it is stored, with its largest matrix being rounded."""
        matrix = max((layer.rows * layer.columns for layer in self.layers), default=0)
        return self.block_weights * self.stored_dtype.itemsize + matrix * ROUNDING_BYTES

    @property
    def calibrating_bytes(self) -> int:
        """That, with two fp32 copies of the block, its Hessians, and a micro-batch running through it."""
        hessians = 4 * sum(layer.columns**2 for layer in self.layers) + 8 * self.most_inputs**2
        running = self.batch_tokens * self.widest * (4 * self.compute_dtype.itemsize + 8)
        return self.rounding_bytes + 8 * self.block_weights + hessians + running

    @property
    def stream_bytes(self) -> int:
        return _COPIES_IN_A_STREAM * self.total_tokens * self.hidden_size * self.compute_dtype.itemsize
