"""Wraps a number format for a matrix whose columns a file holds in another order than the model's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.numeric.format import Choices, Format, Grid


def _from_inner(name: str) -> Any:
    return property(lambda self: getattr(self.inner, name))


@dataclass(frozen=True, kw_only=True)
class Reordered(Format):
    """A format whose codes and scales are in the file's column order, and weights in the model's. Groups move whole."""

    inner: Format
    order: tuple[int, ...]
    """The model's column index at each position in the file."""

    grid_parts = _from_inner("grid_parts")
    sorted_levels = _from_inner("sorted_levels")
    code_bits = _from_inner("code_bits")
    run_width = _from_inner("run_width")
    codebook = _from_inner("codebook")
    has_choices = _from_inner("has_choices")
    part_shape = _from_inner("part_shape")
    with_scales = _from_inner("with_scales")

    @classmethod
    def of(cls, inner: Format, order: Tensor) -> "Reordered":
        shared = {key: getattr(inner, key) for key in ("name", "bits", "group_size", "scale_dtype")}
        return cls(inner=inner, order=tuple(order.tolist()), **shared)

    def choices(self, grid: Grid, group: int) -> Choices:
        return self.inner.choices(grid, self.place_of_group(group))

    def place_of_group(self, group: int) -> int:
        width = self.group_width(len(self.order))
        return self.order[::width].index(group * width)

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        order = self._order(weight)
        return self.inner.fit(weight[:, order], None if importance is None else importance[order])

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        return self.inner.encode(weight[:, self._order(weight)], grid)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return self.inner.decode(codes, grid)[:, self._order(codes).argsort()]

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales, offsets = self.inner.scales_and_offsets(grid, rows)
        places = self._order(scales)[:: self.group_width(len(self.order))].argsort()
        return scales[:, places], offsets[:, places]

    def _order(self, beside: Tensor) -> Tensor:
        return torch.tensor(self.order, device=beside.device)

    def __str__(self) -> str:
        return str(self.inner)
