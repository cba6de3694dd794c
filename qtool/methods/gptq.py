"""GPTQ (Frantar et al.) on one matrix. Recipes call it compensated rounding.

Columns are rounded one by one, and each error is pushed onto the columns that remain. Groups stay contiguous in the
result, so the layouts need no column order. Most formats fix every group's grid first. In those with short groups, a
grid fits well largely by luck, which is lost once GPTQ moves the weights. So they are rounded a group at a time, and
each group tries several grids when its turn comes.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.devices import return_freed_memory
from qtool.numeric import level_rounding
from qtool.numeric.format import Format, Grid, Quantized
from qtool.numeric.products import linear

DAMPINGS = (0.01, 0.05, 0.25, 1.0, 5.0)
_FLOOR = 0.1
_PANEL = 128


class Dampings(NamedTuple):
    rounding: float | None
    """None where the Hessian is singular at every level."""
    correction: float | None
    """None where correcting for earlier errors does not help."""
    beats_nearest: bool


@dataclass(frozen=True)
class Factor:
    """A damped Hessian, ready for rounding. Layers with the same input share one.

    As in LDLQ (Chee et al.), it is never inverted, which saves half the work or more.
    """

    order: Tensor
    """The columns, least important first. They are rounded from the last to the first."""
    lower: Tensor
    """L, in that order, with L Lᵀ the Hessian."""
    damping: float
    whole_groups: Collection[int] = ()
    """The widths of the groups that `order` keeps together."""
    _inverses: dict[tuple[int, int], Tensor] = field(default_factory=dict, compare=False)

    @cached_property
    def places(self) -> Tensor:
        """Of each column in `order`."""
        return self.order.argsort()

    @cached_property
    def importance(self) -> Tensor:
        """What an error in each column costs once the columns that remain have made up for what they can."""
        return self.lower.diagonal().square()[self.places]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse."""
        halfway = solve_triangular(self.lower.T, rows[:, self.order], upper=True, left=False)
        return solve_triangular(self.lower, halfway, upper=False, left=False)[:, self.places]

    def left_after_feedback(self, vectors: Tensor) -> Tensor:
        """The energy that unit errors leave along these vectors, once the columns have made up for each other."""
        solved = solve_triangular(self.lower.T, vectors.index_select(1, self.order), upper=True, left=False)
        return solved.mul_(self.lower.diagonal()).square_().sum()

    @cached_property
    def panels(self) -> list[tuple[slice, Tensor]]:
        """Each panel's span, and its `own_inverse` with the columns in the order that they are rounded."""
        return [(span, self.own_inverse(span).flip(0, 1).contiguous()) for span in self.spans(_PANEL)]

    def spans(self, width: int) -> list[slice]:
        """Places in `order`, a few at a time, as they are to be rounded."""
        return [slice(max(0, stop - width), stop) for stop in range(len(self.order), 0, -width)]

    def own_inverse(self, span: slice) -> Tensor:
        """Of L's diagonal block."""
        if (span.start, span.stop) not in self._inverses:
            identity = torch.eye(span.stop - span.start, dtype=self.lower.dtype, device=self.lower.device)
            self._inverses[span.start, span.stop] = solve_triangular(self.lower[span, span], identity, upper=False)
        return self._inverses[span.start, span.stop]

    def correction(self, lost: Tensor, span: slice) -> Tensor:
        """What the columns of `span` must add to make up for those after it, whose errors are in `lost`."""
        return linear(linear(lost[:, span.stop :], self.lower[span.stop :, span].T), self.own_inverse(span).T)


def factorize(hessian: Tensor, damping: float, formats: Iterable[Format] = ()) -> Factor | None:
    """With more damping if the Hessian is singular; None if no damping helps. `formats` may then choose their grids."""
    attempts = attempt_factors(hessian, [level for level in DAMPINGS if level >= damping], formats)
    return next((factor for factor, is_sound in attempts if is_sound), None)


def attempt_factors(
    hessian: Tensor, dampings: Iterable[float], formats: Iterable[Format] = ()
) -> Iterator[tuple[Factor, Tensor]]:
    """A factor for each damping and whether it is sound, with no wait for the device. Each overwrites the last."""
    energy = hessian.diagonal()
    order = energy.argsort(descending=True, stable=True).flip(0)
    widths = {format.group_width(len(energy)) for format in formats if format.has_choices}
    whole_groups = sorted(width for width in widths if len(energy) % width == _PANEL % width == 0)
    for width in whole_groups:
        ranks = energy.view(-1, width).mean(1).argsort(stable=True).argsort()
        order = order[ranks[order // width].argsort(stable=True)]
    # In proportion to each column, since a few channels may be thousands of times the rest. The floor is for dead ones.
    ridge = energy + _FLOOR * torch.maximum(energy.median(), 1e-4 * energy.mean())
    return_freed_memory(hessian.nbytes)
    damped = torch.empty_like(hessian, memory_format=torch.contiguous_format)
    for damping in dampings:
        for rows, place in zip(order.split(_PANEL), damped.split(_PANEL), strict=True):
            torch.index_select(hessian.index_select(0, rows), 1, order, out=place)
        damped.diagonal().add_(ridge[order], alpha=damping)
        # Transposed, it is in LAPACK's order, and is factorised where it lies.
        lower, failure = torch.linalg.cholesky_ex(damped.T, out=(damped.T, order.new_empty((), dtype=torch.int32)))
        yield Factor(order, lower, damping, whole_groups), (failure == 0) & lower.diagonal().square().sum().isfinite()


def round_gptq(target: Tensor, factor: Factor, format: Format, grid: Grid | None = None) -> Quantized:
    width = format.group_width(target.shape[1])
    chooses = not grid and format.has_choices and width in factor.whole_groups
    grid = grid or format.fit(target, factor.importance)
    scales, offsets = format.scales_and_offsets(grid, len(target))
    levels, lost = format.sorted_levels.to(target.device), target.index_select(1, factor.order)
    thresholds, groups = level_rounding.midpoints(levels), (factor.order // width).flip(0)
    for (span, upper), own_groups in zip(factor.panels, groups.split(_PANEL), strict=True):
        panel = (lost[:, span] + factor.correction(lost, span)).flip(1).contiguous()
        if chooses:
            _round_choosing(panel, upper, format, grid, own_groups[::width].tolist())
        else:
            panel = level_rounding.round_panel(panel, upper, scales, offsets, own_groups, levels, thresholds)
        lost[:, span] -= panel.flip(1)
    return format.quantize(lost.index_select(1, factor.places).neg_().add_(target), grid)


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


def solve_triangular(matrix: Tensor, values: Tensor, *, upper: bool, left: bool = True) -> Tensor:
    """On MPS, torch 2.11 reads a slice from the start of its storage, and so solves another system."""
    matrix, values = (part.clone() if part.storage_offset() else part for part in (matrix, values))
    return torch.linalg.solve_triangular(matrix, values, upper=upper, left=left)
