"""Searches for scales in a format with uneven levels. The torch form and the fused one give the same bits."""

import math

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP, error_costs
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.kernels import fusing


def search_scales(groups: Tensor, importance: Tensor, levels: Tensor, shrinks: tuple[float, ...]) -> Tensor:
    """Returns each group's absmax times the shrink with the least weighted error. Levels must lie in [-1, 1]."""
    peaks = groups.abs().amax(-1)
    # Errors count in about one step between levels, as they do for integers.
    costs = error_costs(importance) * (len(levels) / 2) ** 2
    factors = constants(shrinks, groups.device)
    if fusing.is_fused(groups):
        best = peaks.contiguous()
        return fusing.fused("search_level_scales", best, groups, costs, levels, midpoints(levels), factors)
    return _search_in_torch(groups, peaks, costs, levels, factors)


def _search_in_torch(groups: Tensor, peaks: Tensor, costs: Tensor, levels: Tensor, shrinks: Tensor) -> Tensor:
    least = torch.full_like(peaks, math.inf)
    best = peaks
    thresholds = midpoints(levels)
    for shrink in shrinks:
        scales = peaks * shrink
        steps = (groups * scales.clamp(min=SMALLEST_NORMAL).reciprocal()[..., None]).contiguous()
        misses = levels[torch.bucketize(steps, thresholds)] - steps
        error = (misses * misses * costs).clamp(max=ERROR_CAP).to(torch.int32).sum(-1).float() * (shrink * shrink)
        best = scales.where(error < least, best)
        least = torch.minimum(error, least)
    return best


def midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2
