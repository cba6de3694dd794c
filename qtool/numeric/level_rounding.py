"""GPTQ's inner loops and the scale search, for any format with sorted levels: w = levels[i] * scale + offset.

Each has a torch form for any device and fused ones, and all give the same bits.
"""

import math

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP, error_costs
from qtool.numeric.format import SMALLEST_NORMAL, Choices, as_divisors
from qtool.numeric.kernels import fusing


def round_panel(
    weights: Tensor,
    feedback: Tensor,
    lower: Tensor,
    scales: Tensor,
    offsets: Tensor,
    groups: Tensor,
    levels: Tensor,
    thresholds: Tensor,
    columns: range,
    fed: range,
) -> None:
    """Runs GPTQ on `columns` of `weights` [matrices, rows, all columns], last first, and leaves their errors there.

    Before a column is rounded it gets its `feedback`, which lies in the columns `fed`, and each of the panel's earlier
    errors times its entry in `lower`. `scales` and `offsets` are [matrices, rows, groups], and `groups` has that of
    each column. `thresholds` are the `midpoints` of the levels.
    """
    arguments = feedback, lower, scales, offsets, groups, levels, thresholds
    if fusing.is_fused(weights):
        fusing.fused("round_columns", weights, *arguments, columns.start, fed.start, len(columns))
    else:
        fusing.on_a_gpu("round_columns", _round_in_torch, weights, *arguments, columns, fed)


def best_choices(
    group: Tensor, feedback: Tensor, lower: Tensor, pivots: Tensor, choices: Choices, levels: Tensor
) -> Tensor:
    """Returns the index [rows, 1] of the candidate scale with the least GPTQ loss on one group of one matrix."""
    arguments = group, feedback, lower, pivots / pivots.max(), choices.scales, choices.offsets, levels
    if fusing.is_fused(group):
        totals = fusing.fused("weigh_choices", group.new_empty(choices.scales.shape), *arguments)
    else:
        totals = fusing.on_a_gpu("weigh_choices", _weigh_in_torch, *arguments)
    return totals.argmin(1, keepdim=True)


def _weigh_in_torch(
    group: Tensor, feedback: Tensor, lower: Tensor, costs: Tensor, scales: Tensor, offsets: Tensor, levels: Tensor
) -> Tensor:
    values = (group + feedback).T[..., None].repeat(1, 1, scales.shape[1])
    inverses = as_divisors(scales).reciprocal()
    totals = torch.zeros_like(inverses)
    thresholds = midpoints(levels)
    for j in reversed(range(len(values))):
        rounded = levels[torch.bucketize((values[j] - offsets) * inverses, thresholds)] * scales + offsets
        misses = values[j] - rounded
        totals += misses * misses * costs[j]
        values[:j] += (group[:, j, None] - rounded) * lower[j, :j, None, None]
    return totals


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


def _round_in_torch(
    weights: Tensor,
    feedback: Tensor,
    lower: Tensor,
    scales: Tensor,
    offsets: Tensor,
    groups: Tensor,
    levels: Tensor,
    thresholds: Tensor,
    columns: range,
    fed: range,
) -> Tensor:
    span = slice(columns.start, columns.stop)
    panel = weights[..., span]
    shares = lower[:, span, span]
    values = panel + feedback[..., fed.start : fed.stop]
    own_groups = groups[:, None, span].expand_as(panel)
    scales = scales.gather(2, own_groups)
    offsets = offsets.gather(2, own_groups)
    divisors = as_divisors(scales)
    for j in reversed(range(len(columns))):
        steps = (values[..., j] - offsets[..., j]) / divisors[..., j]
        panel[..., j] -= levels[torch.bucketize(steps, thresholds)] * scales[..., j] + offsets[..., j]
        values[..., :j] += panel[..., j, None] * shares[:, None, j, :j]
    return weights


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
