"""Searches for each group's integer scale and zero point, in torch for any device and fused for a CPU or a GPU.

All give the same bits. Each step is one correctly rounded fp32 operation, and errors are summed as integers, so
the order of a sum cannot change which candidate wins.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP, error_costs
from qtool.numeric.kernels import fusing


class Space(NamedTuple):
    """The search space for integer scales: each shrink of the min/max range, with the two most central zero points."""

    top: int
    symmetric: bool
    shrinks: tuple[float, ...]
    scale_dtype: torch.dtype
    least_scale: float
    greatest_scale: float

    @property
    def step_factors(self) -> tuple[float, float]:
        """Returns the factors that turn a group's maximum and its minimum into their parts of the unclipped scale."""
        half = (self.top + 1) // 2
        return (1 / (half - 1), 1 / half) if self.symmetric else (1 / self.top, 1 / self.top)

    @property
    def limits(self) -> tuple[float, ...]:
        """Returns a kernel's constants: two range factors, then the least, greatest and least normal scale."""
        return *self.step_factors, self.least_scale, self.greatest_scale, torch.finfo(self.scale_dtype).tiny

    @property
    def dropped_bits(self) -> int:
        """Returns the number of fp32 mantissa bits that are lost when a scale is stored."""
        return 23 + round(math.log2(torch.finfo(self.scale_dtype).eps))


def search(groups: Tensor, importance: Tensor, space: Space) -> tuple[Tensor, Tensor]:
    """Returns the scales and zero points with the least weighted squared error, for [rows, groups, width]."""
    arguments = groups, error_costs(importance), constants(space.shrinks, groups.device)
    if fusing.is_fused(groups):
        settings = constants(space.limits, groups.device), space.dropped_bits, space.top, space.symmetric
        found = fusing.fused("search_ranges", groups.new_empty(2, *groups.shape[:2]), *arguments, *settings)
    else:
        found = fusing.on_a_gpu("search_ranges", _search_in_torch, *arguments, space)
    return found[0], found[1]


def residual(groups: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    if fusing.is_fused(groups):
        return fusing.fused("rounding_residual", groups.new_empty(groups.shape), groups, scales, zeros, top)
    return groups - _nearest_steps(groups * scales.reciprocal()[..., None], zeros, top) * scales[..., None]


def candidates(groups: Tensor, space: Space) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each candidate's scales, its zero points, and its scales relative to those of the unclipped range."""
    low = groups.amin(-1).clamp(max=0)
    high = groups.amax(-1).clamp(min=0)
    up = high * space.step_factors[0]
    down = -low * space.step_factors[1]
    step = torch.maximum(up, down) if space.symmetric else up + down
    for shrink in space.shrinks:
        scales = (step * shrink).clamp(space.least_scale, space.greatest_scale).to(space.scale_dtype).float()
        relative = scales / step.clamp(min=space.least_scale)
        if space.symmetric:
            yield scales, torch.full_like(scales, (space.top + 1) // 2), relative
            continue
        below = (space.top / 2 - (high + low) * 0.5 / scales).floor()
        yield scales, below.clamp(0, space.top), relative
        yield scales, (below + 1).clamp(0, space.top), relative


def _search_in_torch(groups: Tensor, costs: Tensor, shrinks: Tensor, space: Space) -> Tensor:
    least = groups.new_full(groups.shape[:2], math.inf)
    best_scales = torch.zeros_like(least)
    best_zeros = torch.zeros_like(least)
    for scales, zeros, relative in candidates(groups, space):
        steps = groups * scales.reciprocal()[..., None]
        misses = _nearest_steps(steps, zeros, space.top) - steps
        total = (misses * misses * costs).clamp(max=ERROR_CAP).to(torch.int32).sum(-1)
        error = total.float() * (relative * relative)
        better = error < least
        least = error.where(better, least)
        best_scales = scales.where(better, best_scales)
        best_zeros = zeros.where(better, best_zeros)
    return torch.stack([best_scales, best_zeros])


def _nearest_steps(steps: Tensor, zeros: Tensor, top: int) -> Tensor:
    return steps.round().clamp(-zeros[..., None], top - zeros[..., None])
