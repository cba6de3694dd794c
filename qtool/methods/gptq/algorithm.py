"""GPTQ (Frantar et al.) on one matrix. Recipes call it compensated rounding.

Columns are rounded one by one, and each error is pushed onto the columns that remain. Groups stay contiguous in the
result, so the layouts need no column order. Most formats fix every group's grid first. In those with short groups, a
grid fits well largely by luck, which is lost once GPTQ moves the weights. So they are rounded a group at a time, and
each group tries several grids when its turn comes.
"""

import torch
from torch import Tensor

from qtool.methods.cholesky import PANEL, Factor, solve_triangular
from qtool.numeric import level_rounding
from qtool.numeric.format import Format, Grid, Quantized


def round_gptq(target: Tensor, factor: Factor, format: Format, grid: Grid | None = None) -> Quantized:
    """`errors` starts as the weights W, and each panel of it becomes W - Q once it is rounded."""
    width = format.group_width(target.shape[1])
    chooses = not grid and format.has_choices and width in factor.whole_groups
    grid = grid or format.fit(target, factor.importance)
    scales, offsets = format.scales_and_offsets(grid, len(target))
    levels, errors = format.sorted_levels.to(target.device), target.index_select(1, factor.order)
    thresholds, groups = level_rounding.midpoints(levels), (factor.order // width).flip(0)
    for (span, upper), own_groups in zip(factor.panels, groups.split(PANEL), strict=True):
        panel = (errors[:, span] + factor.correction(errors, span)).flip(1).contiguous()
        if chooses:
            _round_choosing(panel, upper, format, grid, own_groups[::width].tolist())
        else:
            panel = level_rounding.round_panel(panel, upper, scales, offsets, own_groups, levels, thresholds)
        errors[:, span] -= panel.flip(1)
    return format.quantize(errors.index_select(1, factor.inverse_order).neg_().add_(target), grid)


def _round_choosing(panel: Tensor, upper: Tensor, format: Format, grid: Grid, groups: list[int]) -> None:
    """As `round_panel`, where the panel is these whole groups. `grid` takes what each of them chooses."""
    width, levels = panel.shape[1] // len(groups), format.sorted_levels.to(panel.device)
    thresholds = level_rounding.midpoints(levels)
    one_group = torch.zeros(width, dtype=torch.int64, device=panel.device)
    for place, group in enumerate(groups):
        own, later = slice(place * width, (place + 1) * width), slice((place + 1) * width, None)
        values, choices = panel[:, own].clone(memory_format=torch.contiguous_format), format.choices(grid, group)
        best = level_rounding.best_choices(values, upper[own, own], choices, levels)
        for name, part in choices.parts.items():
            grid[name][:, group] = part.gather(1, best)[:, 0]
        scales, offsets = (part.gather(1, best) for part in (choices.scales, choices.offsets))
        values = level_rounding.round_panel(values, upper[own, own], scales, offsets, one_group, levels, thresholds)
        panel[:, later] -= (panel[:, own] - values) @ solve_triangular(upper[own, own], upper[own, later], upper=True)
        panel[:, own] = values
