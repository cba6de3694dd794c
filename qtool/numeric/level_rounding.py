"""Rounding onto any format's values, seen as sorted levels: w = levels[i] * scale + offset.

Each job has a torch form for any device and fused ones, and all give the same bits.
"""

import math

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP, error_costs
from qtool.numeric.format import SMALLEST_NORMAL, Choices, as_divisors
from qtool.numeric.kernels import fusing


def round_panel(
    panel: Tensor, factor: Tensor, scales: Tensor, offsets: Tensor, groups: Tensor, levels: Tensor, thresholds: Tensor
) -> Tensor:
    """The columns of `panel`, rounded from left to right, with each error pushed onto the later ones through `factor`.

    `panel` is used up. `scales` and `offsets` are [rows, groups], and `groups` has that of each column.
    `thresholds` are the `midpoints` of the levels.
    """
    arguments = factor, scales, offsets, groups, levels, thresholds
    if fusing.is_fused(panel):
        return fusing.fused("round_columns", panel, *arguments)
    return fusing.on_a_gpu("round_columns", _round_in_torch, panel, *arguments)


def best_choices(group: Tensor, factor: Tensor, choices: Choices, levels: Tensor) -> Tensor:
    """For each row [rows, 1], the grid with which `round_panel` would lose least on this one group."""
    diagonal = factor.diagonal()
    shares, costs = factor / diagonal[:, None], (diagonal.min() / diagonal).square()
    arguments = group, shares, costs, choices.scales, choices.offsets, levels
    if fusing.is_fused(group):
        totals = fusing.fused("weigh_choices", group.new_empty(choices.scales.shape), *arguments)
    else:
        totals = fusing.on_a_gpu("weigh_choices", _weigh_in_torch, *arguments)
    return totals.argmin(1, keepdim=True)


def _weigh_in_torch(
    group: Tensor, shares: Tensor, costs: Tensor, scales: Tensor, offsets: Tensor, levels: Tensor
) -> Tensor:
    values, inverses = group.T[..., None].repeat(1, 1, scales.shape[1]), as_divisors(scales).reciprocal()
    totals, thresholds = torch.zeros_like(inverses), midpoints(levels)
    for j, column in enumerate(values):
        nearest = levels[torch.bucketize((column - offsets) * inverses, thresholds)]
        misses = column - (nearest * scales + offsets)
        totals += misses * misses * costs[j]
        values[j + 1 :] -= misses * shares[j, j + 1 :, None, None]
    return totals


def search_scales(groups: Tensor, importance: Tensor, levels: Tensor, shrinks: tuple[float, ...]) -> Tensor:
    """For levels within [-1, 1]: the shrink of each group's largest magnitude with the least weighted error."""
    peaks = groups.abs().amax(-1)
    # Errors count in about one step between levels, as they do for integers.
    costs = error_costs(importance) * (len(levels) / 2) ** 2
    factors = constants(shrinks, groups.device)
    if fusing.is_fused(groups):
        best = peaks.contiguous()
        return fusing.fused("search_level_scales", best, groups, costs, levels, midpoints(levels), factors)
    return _search_in_torch(groups, peaks, costs, levels, factors)


def _round_in_torch(
    panel: Tensor, factor: Tensor, scales: Tensor, offsets: Tensor, groups: Tensor, levels: Tensor, thresholds: Tensor
) -> Tensor:
    panel, scales, offsets = panel.clone(), scales[:, groups], offsets[:, groups]
    for j in range(panel.shape[1]):
        steps = (panel[:, j] - offsets[:, j]) / as_divisors(scales[:, j])
        rounded = levels[torch.bucketize(steps, thresholds)] * scales[:, j] + offsets[:, j]
        errors = (panel[:, j] - rounded) / factor[j, j]
        panel[:, j] = rounded
        panel[:, j + 1 :] -= errors[:, None] * factor[j, j + 1 :]
    return panel


def _search_in_torch(groups: Tensor, peaks: Tensor, costs: Tensor, levels: Tensor, shrinks: Tensor) -> Tensor:
    least, best, thresholds = torch.full_like(peaks, math.inf), peaks, midpoints(levels)
    for shrink in shrinks:
        scales = peaks * shrink
        steps = (groups * scales.clamp(min=SMALLEST_NORMAL).reciprocal()[..., None]).contiguous()
        misses = levels[torch.bucketize(steps, thresholds)] - steps
        error = (misses * misses * costs).clamp(max=ERROR_CAP).to(torch.int32).sum(-1).float() * (shrink * shrink)
        best, least = scales.where(error < least, best), torch.minimum(error, least)
    return best


def midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2
