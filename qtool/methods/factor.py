"""The interface through which GPTQ uses a factorized Hessian, whether that is dense or diagonal plus low rank."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from qtool.numeric.format import Format

PANEL = 128
"""GPTQ's block size: the number of columns that a CPU rounds before it pushes their errors onto the rest."""


@dataclass(frozen=True, kw_only=True)
class Factor(ABC):
    """The L D Lᵀ factorization of a stack of damped Hessians. Layers with the same input share one.

    As in LDLQ (Chee et al.), the columns are rounded from the last to the first. L then does the work of GPTQ's factor
    of the inverse, and nothing is inverted.
    """

    order: Tensor
    """The act-order permutation [matrices, columns], least important first. L and D are in this order."""
    pivots: Tensor  # the diagonal of D
    dampings: Sequence[float | None]
    """Each Hessian's damping, or None if it is singular at every damping. Its factor is then the identity."""
    whole_groups: Collection[int] = ()
    """The widths of the groups that `order` keeps together."""

    has_local_feedback: ClassVar[bool] = True
    """True if the feedback between the columns of one group is large enough to matter in the choice of its scale."""

    @cached_property
    def inverse_order(self) -> Tensor:
        """The position of each column in `order`."""
        return self.order.argsort()

    @cached_property
    def importance(self) -> Tensor:
        """The cost of an error in each column, after the remaining columns have compensated for what they can."""
        return self.pivots.gather(1, self.inverse_order)

    @property
    def panels(self) -> list[slice]:
        return spans(self.order.shape[1], PANEL)

    @abstractmethod
    def solve(self, stack: Tensor) -> Tensor:
        """Returns each matrix times the inverse of its damped Hessian."""

    @abstractmethod
    def corner(self, panel: slice) -> Tensor:
        """Returns a panel's diagonal block of L."""

    @abstractmethod
    def no_errors(self, rows: int) -> Tensor:
        """Returns an empty record of rounding errors, for `feedback` to read and `add_errors` to update."""

    @abstractmethod
    def feedback(self, errors: Tensor, panel: slice) -> Tensor:
        """Returns what a panel's weights must add to compensate for later panels, as [matrices, width, rows]."""

    @abstractmethod
    def add_errors(self, errors: Tensor, panel: slice, new: Tensor) -> None:
        """Records a panel's errors W - Q, which are given as [matrices, width, rows]."""


def act_order(energy: Tensor, formats: Iterable[Format]) -> tuple[Tensor, list[int]]:
    """Sorts columns by rising energy. Returns the order, and the widths of the formats' groups that it keeps whole."""
    formats = list(formats)
    columns = energy.shape[1]
    order = energy.argsort(dim=1, descending=True, stable=True).flip(1)
    if (run := max((format.run_width for format in formats), default=1)) > 1:  # a run keeps its own order
        order = energy.unflatten(1, (-1, run)).mean(2).repeat_interleave(run, 1).argsort(dim=1, stable=True)
    widths = {format.group_width(columns) for format in formats if format.scale_search}
    whole_groups = sorted(width for width in widths if columns % width == PANEL % width == 0)
    for width in whole_groups:
        ranks = energy.unflatten(1, (-1, width)).mean(2).argsort(dim=1, stable=True).argsort()
        order = order.gather(1, ranks.gather(1, order // width).argsort(dim=1, stable=True))
    return order, whole_groups


def spans(length: int, width: int) -> list[slice]:
    return [slice(first, min(first + width, length)) for first in range(0, length, width)]
