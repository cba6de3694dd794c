"""FBGEMM's row-wise formats for embedding tables: w = code * scale + minimum, with one of each for a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.format import Format, Grid


@dataclass(frozen=True, kw_only=True)
class Rowwise(Format):
    grid_parts = ("scales", "minimums")

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        low, high = weight.aminmax(dim=1, keepdim=True)
        limit = torch.finfo(self.scale_dtype).max / 2
        if bool((low < -limit).any() | (high > limit).any()):
            raise InputError(f"{self.name} holds values up to {limit:.3g}, and this table has larger. Use more bits.")
        minimums = low.to(self.scale_dtype)
        scales = self.stored_scales((high - minimums.float()) * (1 / (2**self.bits - 1)))
        return {"scales": scales, "minimums": minimums}

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        steps = (weight - grid["minimums"].float()).div_(grid["scales"].float())
        return steps.round_().clamp_(0, 2**self.bits - 1).to(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return codes.float().mul_(grid["scales"].float()).add_(grid["minimums"].float())

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        return grid["scales"].float(), grid["minimums"].float()

    def __str__(self) -> str:
        return self.name


ROW_INT8 = Rowwise(name="row-int8", bits=8)
ROW_INT4 = Rowwise(name="row-int4", bits=4, scale_dtype=torch.float16)
