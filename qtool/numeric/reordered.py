"""A format for a matrix whose columns a file holds in another order than the model's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric.format import Choices, Format, Grid
from qtool.numeric.lattice import Lattice


@dataclass(frozen=True, kw_only=True)
class Reordered(Format):
    """Codes and grids are in the file's order, and weights in the model's. Groups move whole."""

    inner: Format
    order: tuple[int, ...]
    """The model's column at each place in the file."""

    @classmethod
    def of(cls, inner: Format, order: Tensor) -> "Reordered":
        shared = {key: getattr(inner, key) for key in ("name", "bits", "group_size", "scale_dtype")}
        return cls(inner=inner, order=tuple(order.tolist()), **shared)

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return self.inner.grid_parts

    @property
    def sorted_levels(self) -> Tensor:
        return self.inner.sorted_levels

    @property
    def code_bits(self) -> int:
        return self.inner.code_bits

    @property
    def run_width(self) -> int:
        return self.inner.run_width

    def lattice(self, device: torch.device) -> Lattice:
        return self.inner.lattice(device)

    @property
    def has_choices(self) -> bool:
        return self.inner.has_choices

    def choices(self, grid: Grid, group: int) -> Choices:
        return self.inner.choices(grid, self.place_of_group(group))

    def place_of_group(self, group: int) -> int:
        width = self.group_width(len(self.order))
        return self.order[::width].index(group * width)

    def part_shape(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        return self.inner.part_shape(part, rows, columns)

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

    def with_scales(self, grid: Grid, scales: Tensor) -> Grid:
        return self.inner.with_scales(grid, scales)

    def _order(self, beside: Tensor) -> Tensor:
        return torch.tensor(self.order, device=beside.device)

    def __str__(self) -> str:
        return str(self.inner)
