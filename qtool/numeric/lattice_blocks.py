"""ggml's i-quants IQ1 to IQ3: each run of weights is an entry of a fixed codebook, times its group's scale.

A code is still the index of one weight's level. Only the file holds the codebook indices and the signs.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor

from qtool.numeric.blocks import SUPERBLOCK, Blocks
from qtool.numeric.constants import on_device
from qtool.numeric.format import Grid, Quantized
from qtool.numeric.lattice import RUN, IQuantCodebook, Signs
from qtool.numeric.level_rounding import midpoints
from qtool.numeric.panel_rounding import round_groups
from qtool.numeric.scale_search import ScaleLimits, ScaleSearch

SHIFT = 0.125
_MOVES = (0, 2, -2, 4, -4, 6, -6)
"""The changes tried on a group's integer scale. Types with fewer bits try only the first few."""
_MOST_EIGHTHS = 128
_USUAL_PEAK = 3
"""A group's typical absmax, in units of its RMS. Beyond it, the scale follows the largest weight."""
_HEADROOM = 0.87
"""The share of the top integer scale at which a block's largest group starts, since GPTQ may enlarge it."""


@dataclass(frozen=True, kw_only=True)
class LatticeBlocks(Blocks):
    """An i-quant format: w = codebook entry * sign * d * steps, where `steps` is an odd integer for each group."""

    signs: Signs
    unit: float = 1
    """The factor by which the entries of ggml's codebook are multiplied."""
    usual_scale: float
    """The best scale for normally distributed weights with an RMS of one."""

    needs_calibration = True
    run_width = RUN
    grid_parts: ClassVar[tuple[str, ...]] = ("scales", "steps")

    @property
    def code_bits(self) -> int:
        return self.top.bit_length()

    @property
    def table(self) -> Tensor:
        """Returns the codebook as [entries, weights in an entry], in the file's order."""
        return _ggml_table(self.name) * self.unit

    @property
    def sorted_levels(self) -> Tensor:
        return _levels(self)

    def codebook(self, device: torch.device) -> IQuantCodebook:
        return _codebook(self, device)

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        """Fits an i-quant's scales. With `importance` it skips the slow search, as GPTQ or AWQ will refine them."""
        groups = self.grouped(weight)
        shares = self._weighting(weight, importance).sqrt()
        squares = groups.square()
        shares = shares / shares.sum(-1, keepdim=True)
        peaks = (squares * (shares * groups.shape[2]).clamp(max=1)).amax(-1) / _USUAL_PEAK**2
        wanted = torch.linalg.vecdot(squares, shares).maximum(peaks).sqrt() * self.usual_scale
        in_blocks = wanted.unflatten(1, (-1, SUPERBLOCK // groups.shape[2]))
        step = self.stored_scales(in_blocks.amax(-1) / (self.most_steps * _HEADROOM))
        counts = ((in_blocks / step.float()[..., None] - 1) / 2).round_().clamp_(0, self.most_steps // 2)
        grid = {"scales": step, "steps": (2 * counts + 1).flatten(1).half()}
        if "signs" in self.grid_parts:
            grid["signs"] = torch.ones_like(grid["steps"])
        if importance is not None:
            return grid
        grids = self._search_from(grid)
        round_groups(groups.flatten(0, 1), grids, self, self.scale_search)
        return self._grid_of(grids)

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = self._by_group(grid, "scales", "steps")
        return scales, torch.zeros_like(scales)

    @property
    def scale_search(self) -> ScaleSearch:
        shifts = (1, -1) if "signs" in self.grid_parts else (1,)
        return ScaleSearch(tuple(product(_MOVES[: 2 * self.bits + 1], shifts)), ScaleLimits(float(self.most_steps)))

    def start_search(self, weight: Tensor, importance: Tensor) -> Tensor:
        return self._search_from(self.fit(weight, importance))

    def end_search(self, rounded: Tensor, grids: Tensor) -> Quantized:
        return Quantized(self, self._codes_of(rounded, grids), self._grid_of(grids))

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        grids = self._search_from(grid)
        unmoved = self.scale_search._replace(moves=((0, 1),))
        rounded = round_groups(self.grouped(weight).flatten(0, 1), grids, self, unmoved)
        return self._codes_of(rounded.view(weight.shape), grids)

    def _search_from(self, grid: Grid) -> Tensor:
        _, steps = self._counts_and_steps(grid, "scales", "steps")
        return torch.stack([*self.scales_and_offsets(grid, len(steps)), steps, steps])

    def _grid_of(self, grids: Tensor) -> Grid:
        grid = self._counted(grids[0], grids[2], "scales", "steps")
        return grid | {"signs": grids[1].sign().half()} if "signs" in self.grid_parts else grid

    def _codes_of(self, rounded: Tensor, grids: Tensor) -> Tensor:
        eighths = (self.grouped(rounded) - grids[1, ..., None]).div_(grids[0, ..., None] / 8).round_()
        places = eighths.clamp_(-_MOST_EIGHTHS, _MOST_EIGHTHS).add_(_MOST_EIGHTHS).int().flatten()
        return _codes_by_eighths(self, rounded.device).index_select(0, places).view(rounded.shape)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return super().decode(on_device(self.sorted_levels, codes.device)[codes.int()], grid)


@dataclass(frozen=True, kw_only=True)
class ShiftedGroups(LatticeBlocks):
    """The IQ1_S format, in which all weights of a group are shifted up or down by an eighth of its scale."""

    grid_parts = ("scales", "steps", "signs")

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = self._by_group(grid, "scales", "steps")
        return scales, scales * grid["signs"].float() * SHIFT


@dataclass(frozen=True, kw_only=True)
class ShiftedRuns(LatticeBlocks):
    """The IQ1_M format. Each run has its own shift, so the codebook is listed twice: shifted up, then down."""

    @property
    def table(self) -> Tensor:
        return torch.cat([super().table + SHIFT, super().table - SHIFT])


@cache
def _ggml_table(name: str) -> Tensor:
    from gguf import quants

    codec = getattr(quants, name)
    codec.init_grid()
    return torch.tensor(codec.grid[0, 0], device="cpu")


@cache
def _levels(format: LatticeBlocks) -> Tensor:
    values = format.table.unique()
    return values if format.signs == Signs.NONE else torch.cat([-values.flip(0), values])


@cache
def _codes_by_eighths(format: LatticeBlocks, device: torch.device) -> Tensor:
    """Returns the code of each multiple of 1/8, which every level is. A lookup is much faster than a search."""
    values = torch.arange(-_MOST_EIGHTHS, _MOST_EIGHTHS + 1, device="cpu") / 8
    return torch.bucketize(values, midpoints(format.sorted_levels)).to(device, torch.uint8)


@cache
def _codebook(format: LatticeBlocks, device: torch.device) -> IQuantCodebook:
    return IQuantCodebook(format.table.contiguous().to(device), format.signs)
