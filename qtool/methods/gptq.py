"""GPTQ (Frantar et al.) on one matrix. Recipes call it compensated rounding.

Columns are rounded one by one, and each error is pushed onto the columns that remain. Every group's grid is fixed
first and groups stay contiguous, so the layouts need no column order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from qtool.common.devices import return_freed_memory
from qtool.numeric import level_rounding
from qtool.numeric.format import Format, Grid, Quantized
from qtool.numeric.products import linear

DAMPINGS = (0.01, 0.05, 0.25, 1.0, 5.0)
_FLOOR = 0.1
_PANEL = 128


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

    @property
    def importance(self) -> Tensor:
        """What an error in each column costs once the columns that remain have made up for what they can."""
        return self.lower.diagonal().square()[self.order.argsort()]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse."""
        halfway = solve_triangular(self.lower.T, rows[:, self.order], upper=True, left=False)
        return solve_triangular(self.lower, halfway, upper=False, left=False)[:, self.order.argsort()]

    def spans(self, width: int) -> list[slice]:
        """Places in `order`, a few at a time, as they are to be rounded."""
        return [slice(max(0, stop - width), stop) for stop in range(len(self.order), 0, -width)]

    def own_inverse(self, span: slice) -> Tensor:
        """Of L's diagonal block."""
        identity = torch.eye(span.stop - span.start, dtype=self.lower.dtype, device=self.lower.device)
        return solve_triangular(self.lower[span, span], identity, upper=False)

    def correction(self, lost: Tensor, span: slice, own_inverse: Tensor) -> Tensor:
        """What the columns of `span` must add to make up for those after it, whose errors are in `lost`."""
        return linear(linear(lost[:, span.stop :], self.lower[span.stop :, span].T), own_inverse.T)


def factorize(hessian: Tensor, damping: float) -> Factor | None:
    """With more damping if the Hessian is singular; None if no damping helps."""
    energy = hessian.diagonal()
    order = energy.argsort(descending=True, stable=True).flip(0)
    # In proportion to each column, since a few channels may be thousands of times the rest. The floor is for dead ones.
    ridge = energy + _FLOOR * max(float(energy.median()), 1e-4 * float(energy.mean()))
    return_freed_memory(hessian.nbytes)
    damped = torch.empty_like(hessian, memory_format=torch.contiguous_format)
    for tried in (level for level in DAMPINGS if level >= damping):
        for rows, place in zip(order.split(_PANEL), damped.split(_PANEL), strict=True):
            torch.index_select(hessian.index_select(0, rows), 1, order, out=place)
        damped.diagonal().add_(ridge[order], alpha=tried)
        # Transposed, it is in LAPACK's order, and is factorised where it lies.
        lower, failure = torch.linalg.cholesky_ex(damped.T, out=(damped.T, order.new_empty((), dtype=torch.int32)))
        if not failure and math.isfinite(lower.diagonal().square().sum()):
            return Factor(order, lower, tried)
    return None


def round_gptq(target: Tensor, factor: Factor, format: Format, grid: Grid | None = None) -> Quantized:
    grid = grid or format.fit(target, factor.importance)
    scales, offsets = format.scales_and_offsets(grid, len(target))
    groups = factor.order // format.group_width(target.shape[1])
    levels, lost = format.sorted_levels.to(target.device), target[:, factor.order]
    for span in factor.spans(_PANEL):
        inverse, own_groups = factor.own_inverse(span), groups[span].flip(0)
        panel = (lost[:, span] + factor.correction(lost, span, inverse)).flip(1).contiguous()
        level_rounding.round_panel(panel, inverse.flip(0, 1), scales[:, own_groups], offsets[:, own_groups], levels)
        lost[:, span] -= panel.flip(1)
    return format.quantize(lost[:, factor.order.argsort()].neg_().add_(target), grid)
