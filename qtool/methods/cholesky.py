"""The Cholesky factor of a damped Hessian, with its columns in the order of their importance."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from qtool.common.devices import return_freed_memory
from qtool.numeric.format import Format
from qtool.numeric.products import linear

DAMPINGS = (0.01, 0.05, 0.25, 1.0, 5.0)
PANEL = 128
"""The columns that are rounded before their errors are pushed onto the rest: GPTQ's block size."""
_FLOOR = 0.1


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
    def inverse_order(self) -> Tensor:
        """The position of each column in `order`."""
        return self.order.argsort()

    @cached_property
    def importance(self) -> Tensor:
        """What an error in each column costs once the columns that remain have made up for what they can."""
        return self.lower.diagonal().square()[self.inverse_order]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse."""
        halfway = solve_triangular(self.lower.T, rows[:, self.order], upper=True, left=False)
        return solve_triangular(self.lower, halfway, upper=False, left=False)[:, self.inverse_order]

    def left_after_feedback(self, vectors: Tensor) -> Tensor:
        """The energy that unit errors leave along these vectors, once the columns have made up for each other."""
        solved = solve_triangular(self.lower.T, vectors.index_select(1, self.order), upper=True, left=False)
        return solved.mul_(self.lower.diagonal()).square_().sum()

    @cached_property
    def panels(self) -> list[tuple[slice, Tensor]]:
        """Each panel's span, and its `block_inverse` with the columns in the order that they are rounded."""
        return [(span, self.block_inverse(span).flip(0, 1).contiguous()) for span in self.spans(PANEL)]

    def spans(self, width: int) -> list[slice]:
        """Places in `order`, a few at a time, as they are to be rounded."""
        return [slice(max(0, stop - width), stop) for stop in range(len(self.order), 0, -width)]

    def block_inverse(self, span: slice) -> Tensor:
        """Of L's diagonal block."""
        if (span.start, span.stop) not in self._inverses:
            identity = torch.eye(span.stop - span.start, dtype=self.lower.dtype, device=self.lower.device)
            self._inverses[span.start, span.stop] = solve_triangular(self.lower[span, span], identity, upper=False)
        return self._inverses[span.start, span.stop]

    def correction(self, errors: Tensor, span: slice) -> Tensor:
        """What the columns of `span` must add to make up for those after it, whose errors are in `errors`."""
        return linear(linear(errors[:, span.stop :], self.lower[span.stop :, span].T), self.block_inverse(span).T)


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
    whole_groups = sorted(width for width in widths if len(energy) % width == PANEL % width == 0)
    for width in whole_groups:
        ranks = energy.view(-1, width).mean(1).argsort(stable=True).argsort()
        order = order[ranks[order // width].argsort(stable=True)]
    # In proportion to each column, since a few channels may be thousands of times the rest. The floor is for dead ones.
    ridge = energy + _FLOOR * torch.maximum(energy.median(), 1e-4 * energy.mean())
    return_freed_memory(hessian.nbytes)
    damped = torch.empty_like(hessian, memory_format=torch.contiguous_format)
    for damping in dampings:
        for rows, place in zip(order.split(PANEL), damped.split(PANEL), strict=True):
            torch.index_select(hessian.index_select(0, rows), 1, order, out=place)
        damped.diagonal().add_(ridge[order], alpha=damping)
        # Transposed, it is in LAPACK's order, and is factorised where it lies.
        lower, failure = torch.linalg.cholesky_ex(damped.T, out=(damped.T, order.new_empty((), dtype=torch.int32)))
        yield Factor(order, lower, damping, whole_groups), (failure == 0) & lower.diagonal().square().sum().isfinite()


def solve_triangular(matrix: Tensor, values: Tensor, *, upper: bool, left: bool = True) -> Tensor:
    """On MPS, torch 2.11 reads a slice from the start of its storage, and so solves another system."""
    matrix, values = (part.clone() if part.storage_offset() else part for part in (matrix, values))
    return torch.linalg.solve_triangular(matrix, values, upper=upper, left=left)
