"""Searches for scales in a format with uneven levels. The torch form and the fused one give the same bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP, error_costs
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.kernels import fusing

_VALUES_AT_ONCE = 1 << 25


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
    thresholds = midpoints(levels)

    def errors(picked: slice) -> Tensor:
        steps = (groups * candidates[picked].clamp(min=SMALLEST_NORMAL).reciprocal()[..., None]).contiguous()
        misses = levels[torch.bucketize(steps, thresholds)] - steps
        totals = (misses * misses * costs).clamp(max=ERROR_CAP).to(torch.int32).sum(-1)
        return totals.float() * shrinks[picked, None, None].square()

    candidates = peaks * shrinks[:, None, None]
    return least_error(candidates, errors, groups)


def least_error(candidates: Tensor, errors: Callable[[slice], Tensor], groups: Tensor) -> Tensor:
    """Picks each group's first best scale from [candidates, rows, groups]. `errors` scores a slice of those."""
    at_once = 1 if groups.is_cpu else max(1, _VALUES_AT_ONCE // max(1, groups.numel()))  # a GPU pays for each launch
    found = torch.cat([errors(slice(start, start + at_once)) for start in range(0, len(candidates), at_once)])
    return candidates.take_along_dim(found.nan_to_num(torch.inf, torch.inf).argmin(0, keepdim=True), 0)[0]


def midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2
