"""Presents fp16 and bf16 as number formats, for layouts such as GGUF in which every matrix has a type."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.format import Format, Grid


@dataclass(frozen=True, kw_only=True)
class Halves(Format):
    """An unquantized 16-bit float format: each code is the float's bit pattern, and every scale is one."""

    dtype: torch.dtype
    bits: int = 16

    own_layout = "gguf"
    tuned_parts = ()

    @property
    def sorted_levels(self) -> Tensor:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(self.dtype).float()
        return values[values.isfinite()].unique()

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        return {"scales": weight.new_ones(len(weight), 1, dtype=self.scale_dtype)}

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        halves = weight.to(self.dtype)
        if halves.isinf().any():
            raise InputError(f"A weight of {float(weight.abs().max()):.3g} is too large for {self.name}. Use BF16.")
        return halves.view(torch.int16)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return codes.view(self.dtype).float()
