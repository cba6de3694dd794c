"""Compensated rounding of one matrix: GPTQ (Frantar et al.).

Columns are rounded one by one, and each error is pushed onto the columns that remain. Every group's grid is fixed
first and groups stay contiguous, so the layouts need no column order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric import ladders
from qtool.numeric.format import SMALLEST_NORMAL, Format, Quantized
from qtool.numeric.products import inverse_cholesky, linear

DAMPINGS = (0.01, 0.05, 0.25, 1.0, 5.0)
_FLOOR = 0.1
_PANEL = 128


@dataclass(frozen=True)
class Factor:
    """A damped Hessian, ready for rounding. Layers with the same input share one."""

    order: Tensor
    """The columns, most important first."""
    upper: Tensor
    """U, in that order, with UᵀU the inverse."""
    damping: float

    @property
    def importance(self) -> Tensor:
        """What an error in each column costs once the later columns have made up for what they can."""
        return torch.empty_like(self.upper[0]).index_put_((self.order,), self.upper.diagonal() ** -2)

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse."""
        solved = linear(linear(rows[:, self.order], self.upper), self.upper.T)
        return solved[:, self.order.argsort()]


def factorize(hessian: Tensor, damping: float) -> Factor | None:
    """With more damping if the Hessian is singular; None if no damping helps."""
    energy = hessian.diagonal()
    order = energy.argsort(descending=True, stable=True)
    # In proportion to each column, since a few channels may be thousands of times the rest. The floor is for dead ones.
    ridge = energy + _FLOOR * max(float(energy.median()), 1e-4 * float(energy.mean()))
    backwards = order.flip(0)
    for tried in (level for level in DAMPINGS if level >= damping):
        damped = hessian.index_select(0, backwards).index_select(1, backwards)
        damped.diagonal().add_(ridge[backwards], alpha=tried)
        # The Cholesky factor in reverse order, inverted, is U: one factorisation and not two.
        if (inverse := inverse_cholesky(damped)) is not None:
            upper = inverse.flip(0, 1)
            if math.isfinite(upper.sum()) and float(upper.diagonal().min()) > SMALLEST_NORMAL**0.5:
                return Factor(order, upper, tried)
    return None


def round_compensated(target: Tensor, factor: Factor, number: Format) -> Quantized:
    grid = number.fit(target, factor.importance)
    scales, offsets = number.ladder_grid(grid, len(target))
    groups = factor.order // number.group_width(target.shape[1])
    levels, work = number.ladder.to(target.device), target[:, factor.order]
    for start in range(0, work.shape[1], _PANEL):
        here, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
        panel = work[:, here].contiguous()
        errors = ladders.round_panel(
            panel, factor.upper[here, here], scales[:, groups[here]], offsets[:, groups[here]], levels
        )
        work[:, here] = panel
        if start + _PANEL < work.shape[1]:
            work[:, later] -= linear(errors, factor.upper[here, later].T)
    return number.quantize(work[:, factor.order.argsort()], grid)
