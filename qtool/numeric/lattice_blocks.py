"""ggml's i-quants IQ1 to IQ3: each run of weights is an entry of a fixed codebook, times its group's scale.

A code is still the index of one weight's level. Only the file holds the codebook indices and the signs.
"""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from qtool.numeric import iquant_rounding
from qtool.numeric.blocks import SUPERBLOCK, Blocks
from qtool.numeric.constants import constants, on_device
from qtool.numeric.format import Choices, Grid
from qtool.numeric.lattice import RUN, IQuantCodebook, Signs
from qtool.numeric.level_rounding import midpoints

SHIFT = 0.125
_MOVES = (0, 1, -1, 2, -2, 3, -3)
"""The changes tried on a group's integer scale. Types with fewer bits try only the first few."""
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
        apart = {name: part.reshape(-1, 1) for name, part in grid.items()}
        apart["scales"] = step.repeat_interleave(in_blocks.shape[2], 1).view(-1, 1)
        choices = self.choices(apart, 0)
        best = iquant_rounding.round_nearest(groups.flatten(0, 1), choices, self.codebook(weight.device)).choice
        return grid | {name: part.gather(1, best).view_as(wanted).half() for name, part in choices.parts.items()}

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = self._by_group(grid, "scales", "steps")
        return scales, torch.zeros_like(scales)

    def choices(self, grid: Grid, group: int) -> Choices:
        moves = constants(_MOVES[: 2 * self.bits + 1], grid["steps"].device)
        steps = (grid["steps"][:, group, None].float() + 2 * moves).clamp_(1, self.most_steps)
        scales = steps * self._step_of(grid, "scales", group)
        return Choices({"steps": steps}, scales, torch.zeros_like(scales))

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        scales, offsets = (each.reshape(-1, 1) for each in self.scales_and_offsets(grid, len(weight)))
        groups = self.grouped(weight).flatten(0, 1)
        codebook = self.codebook(weight.device)
        values = iquant_rounding.round_nearest(groups, Choices({}, scales, offsets), codebook).values
        thresholds = midpoints(on_device(self.sorted_levels, weight.device))
        return torch.bucketize((values - offsets) / scales, thresholds, out_int32=True).to(torch.uint8).view_as(weight)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return super().decode(on_device(self.sorted_levels, codes.device)[codes.int()], grid)


@dataclass(frozen=True, kw_only=True)
class ShiftedGroups(LatticeBlocks):
    """The IQ1_S format, in which all weights of a group are shifted up or down by an eighth of its scale."""

    grid_parts = ("scales", "steps", "signs")

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = self._by_group(grid, "scales", "steps")
        return scales, scales * grid["signs"].float() * SHIFT

    def choices(self, grid: Grid, group: int) -> Choices:
        parts, scales, _ = super().choices(grid, group)
        own = grid["signs"][:, group, None].float().expand_as(scales)
        signs = torch.cat([own, -own], 1)
        scales = scales.repeat(1, 2)
        return Choices({"steps": parts["steps"].repeat(1, 2), "signs": signs}, scales, scales * signs * SHIFT)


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
def _codebook(format: LatticeBlocks, device: torch.device) -> IQuantCodebook:
    return IQuantCodebook(format.table.T.contiguous().to(device), format.signs)
