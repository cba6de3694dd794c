"""Wraps a number format for a matrix whose columns a file holds in another order than the model's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.numeric.format import Format, Grid, Quantized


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
    scale_search = _from_inner("scale_search")
    part_shape = _from_inner("part_shape")
    with_scales = _from_inner("with_scales")

    @classmethod
    def of(cls, inner: Format, order: Tensor) -> "Reordered":
        shared = {key: getattr(inner, key) for key in ("name", "bits", "group_size", "scale_dtype")}
        return cls(inner=inner, order=tuple(order.tolist()), **shared)

    def start_search(self, weight: Tensor, importance: Tensor) -> Tensor:
        order = self._order(weight)
        return self.inner.start_search(weight[:, order], importance[order])[..., self._group_order(weight).argsort()]

    def end_search(self, rounded: Tensor, grids: Tensor) -> Quantized:
        found = self.inner.end_search(rounded[:, self._order(rounded)], grids[..., self._group_order(rounded)])
        return Quantized(self, found.codes, found.grid)

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        order = self._order(weight)
        return self.inner.fit(weight[:, order], None if importance is None else importance[order])

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        return self.inner.encode(weight[:, self._order(weight)], grid)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return self.inner.decode(codes, grid)[:, self._order(codes).argsort()]

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales, offsets = self.inner.scales_and_offsets(grid, rows)
        places = self._group_order(scales).argsort()
        return scales[:, places], offsets[:, places]

    def _order(self, beside: Tensor) -> Tensor:
        return torch.tensor(self.order, device=beside.device)

    def _group_order(self, beside: Tensor) -> Tensor:
        width = self.group_width(len(self.order))
        return self._order(beside)[::width] // width

    def __str__(self) -> str:
        return str(self.inner)
