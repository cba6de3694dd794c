"""Integer formats with evenly spaced levels: w = (code - zero) * scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric import ranges
from qtool.numeric.format import Format, Grid, ungrouped
from qtool.numeric.kernels import fusing

# A candidate range leaves out this many steps of the full one. Counted in steps, one list suits every bit width.
_SEARCHED_CLIPS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5)
_CLIPS_OF_A_ROW = (0.0, 1.0, 2.0, 3.0, 4.5, 6.0, 8.0, 10.0)
"""The clips tried per channel at 3 and 4 bits, since a row has farther outliers. Other bit widths gain nothing."""
_JUDGED_CLIPS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.75, 3.5, 4.5, 6.0)
_BF16_RANGE_EXACT_IN_FP16 = (2.0**-17, 65280.0)


@dataclass(frozen=True, kw_only=True)
class Integer(Format):
    symmetric: bool = False
    """True if no zero points are stored, because zero is always the middle code."""
    passes_through_fp16: bool = False
    """True if the scales must be exact in fp16 as well as in their stored dtype."""

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return ("scales",) if self.symmetric else ("scales", "zeros")

    @property
    def scale_limits(self) -> tuple[float, float]:
        return _BF16_RANGE_EXACT_IN_FP16 if self.passes_through_fp16 else super().scale_limits

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        importance = torch.ones_like(weight[:1]) if importance is None else importance[None]
        clips = _CLIPS_OF_A_ROW if self.group_size is None and self.bits in (3, 4) else _SEARCHED_CLIPS
        return self._grid(*ranges.search(self.grouped(weight), self.grouped(importance)[0], self._space(clips)))

    def clipped_grids(self, weight: Tensor) -> Iterator[Grid]:
        for scales, zeros, _ in ranges.candidates(self.grouped(weight), self._space(_JUDGED_CLIPS)):
            yield self._grid(scales, zeros)

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        groups = self.grouped(weight)
        scales = grid["scales"].float()
        zeros = self.zeros(grid)
        if fusing.is_fused(groups):
            codes = groups.new_empty(groups.shape, dtype=torch.uint8)
            fusing.fused("encode_integers", codes, groups, scales, zeros, self.top)
        else:
            steps = (groups * scales.reciprocal()[..., None]).round_()
            codes = steps.add_(zeros[..., None]).clamp_(0, self.top).to(torch.uint8)
        return ungrouped(codes, weight.shape[1])

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        steps = self.grouped(codes).float().sub_(self.zeros(grid)[..., None])
        return ungrouped(steps.mul_(grid["scales"].float()[..., None]), codes.shape[1])

    def residual(self, weight: Tensor, grid: Grid) -> Tensor:
        lost = ranges.residual(self.grouped(weight), grid["scales"].float(), self.zeros(grid), self.top)
        return ungrouped(lost, weight.shape[1])

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = grid["scales"].float()
        return scales, -self.zeros(grid) * scales

    def zeros(self, grid: Grid) -> Tensor:
        """Returns the zero points in fp32, including the implied ones of a symmetric format."""
        if self.symmetric:
            return torch.full_like(grid["scales"], 2 ** (self.bits - 1), dtype=torch.float32)
        return grid["zeros"].float()

    def _space(self, clips: tuple[float, ...]) -> ranges.Space:
        shrinks = tuple(self.top / (self.top + clip) for clip in clips)
        return ranges.Space(self.top, self.symmetric, shrinks, self.scale_dtype, *self.scale_limits)

    def _grid(self, scales: Tensor, zeros: Tensor) -> Grid:
        grid = {"scales": scales.to(self.scale_dtype)}
        return grid if self.symmetric else grid | {"zeros": zeros.to(torch.uint8)}

    @property
    def grouping(self) -> str:
        return super().grouping + (", symmetric" if self.symmetric else "")


INT2, INT3, INT4, INT5, INT6, INT8 = (Integer(name=f"int{bits}", bits=bits) for bits in (2, 3, 4, 5, 6, 8))
