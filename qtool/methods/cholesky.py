"""Computes the Cholesky factors of a stack of damped Hessians, with the columns in act-order."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qtool.numeric.format import Format
from qtool.numeric.products import add_product, product

BLOCK = 512  # the factorization and the solves go in blocks, so that nearly all of their work is matrix products
PANEL = 128
"""GPTQ's block size: the number of columns that a CPU rounds before it pushes their errors onto the rest."""
LEAST_DAMPING = 0.01
_FLOOR = 0.1
_RETRY_FACTOR = 5
_LAST_RETRY = 5.0
_PERMUTED_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Factor:
    """The L D Lᵀ factorization of a stack of Hessians, ready for GPTQ. Layers with the same input share one.

    As in LDLQ (Chee et al.), the columns are rounded from the last to the first. L then does the work of GPTQ's factor
    of the inverse, and nothing is inverted.
    """

    order: Tensor
    """The act-order permutation [matrices, columns], least important first. `lower` and `pivots` are in this order."""
    lower: Tensor
    """The unit lower-triangular L. Above its diagonal blocks lie remains of the Hessian, which nothing reads."""
    pivots: Tensor  # the diagonal of D
    dampings: Sequence[float | None]
    """Each Hessian's damping, or None if it is singular at every damping. Its factor is then the identity."""
    whole_groups: Collection[int] = ()
    """The widths of the groups that `order` keeps together."""

    @cached_property
    def inverse_order(self) -> Tensor:
        """The position of each column in `order`."""
        return self.order.argsort()

    @cached_property
    def importance(self) -> Tensor:
        """The cost of an error in each column, after the remaining columns have compensated for what they can."""
        return self.pivots.gather(1, self.inverse_order)

    def apart(self) -> list["Factor"]:
        """Splits the stack into one factor for each matrix."""
        parts = zip(self.order, self.lower, self.pivots, self.dampings, strict=True)
        return [
            Factor(order[None], lower[None], pivots[None], [damping], self.whole_groups)
            for order, lower, pivots, damping in parts
        ]

    def ordered(self, stack: Tensor) -> Tensor:
        """Returns a copy of a [matrices, rows, columns] tensor, with the columns in act-order."""
        return _with_columns(stack, self.order)

    def unordered(self, stack: Tensor) -> Tensor:
        return _with_columns(stack, self.inverse_order)

    def solve(self, stack: Tensor) -> Tensor:
        """Returns each matrix times the inverse of its damped Hessian."""
        rows = self.ordered(stack)
        blocks = spans(stack.shape[2], BLOCK)
        for block, inverse in zip(blocks, self._block_inverses, strict=True):
            if block.start:
                add_product(rows[..., block], rows[..., : block.start], self.lower[:, block, : block.start].mT, -1)
            rows[..., block] = product(rows[..., block], inverse.mT)
        rows /= self.pivots[:, None]
        for block, inverse in zip(blocks[::-1], self._block_inverses[::-1], strict=True):
            if block != blocks[-1]:
                add_product(rows[..., block], rows[..., block.stop :], self.lower[:, block.stop :, block], -1)
            rows[..., block] = product(rows[..., block], inverse)
        return self.unordered(rows)

    @cached_property
    def _block_inverses(self) -> list[Tensor]:
        return [_inverse(self.lower[:, block, block]) for block in spans(self.order.shape[1], BLOCK)]


def factorize(
    hessians: Tensor,
    dampings: float | Tensor,
    formats: Iterable[Format] = (),
    *,
    energy: Tensor | None = None,
    overwrite: bool = False,
) -> Factor:
    """Factorizes one Hessian or a stack, with more damping for a singular one. The order keeps `formats`' groups whole.

    The damping is in proportion to each column's `energy`, which is the diagonal unless it is given.
    With `overwrite`, the factor takes the place of the Hessians, which are among the largest things in memory.
    """
    stack = (hessians if overwrite else hessians.clone()).contiguous().view(-1, *hessians.shape[-2:])
    order, whole_groups = _order(stack.diagonal(0, 1, 2), formats)
    ridge = _ridge((stack.diagonal(0, 1, 2) if energy is None else energy).gather(1, order))
    _permute(stack, order)
    levels = stack.new_ones(len(stack)) * dampings
    blocks = spans(stack.shape[1], BLOCK)
    undamped = [stack[:, block, block].clone() for block in blocks]
    while True:
        # The identity takes no ridge, which would be NaN where the Hessian was.
        is_sound = _factorize_in_place(stack, (ridge * levels[:, None]).where(levels[:, None] > 0, 0))
        soundness, used = torch.stack([is_sound.to(levels.dtype), levels]).tolist()  # the only wait for the device
        if all(soundness):
            break
        for block, kept in zip(blocks, undamped, strict=True):
            stack[:, block.stop :, block] = stack[:, block, block.stop :].mT
            stack[:, block, block] = kept
        levels = levels.where(is_sound, (levels * _RETRY_FACTOR).where(levels < _LAST_RETRY, 0))
        for matrix, level in zip(stack, levels.tolist(), strict=True):
            if not level:
                matrix.zero_().diagonal().fill_(1)
    roots = stack.diagonal(0, 1, 2).clone()
    return Factor(order, stack.div_(roots[:, None]), roots.square(), [level or None for level in used], whole_groups)


def spans(length: int, width: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + width, length)) for first in range(start, length, width)]


def solve_lower(matrix: Tensor, values: Tensor, *, left: bool = True) -> Tensor:
    """Solves a lower-triangular system. On MPS it copies first, since torch 2.11 ignores a slice's offset there."""
    if matrix.is_mps:
        matrix = matrix.clone()
        values = values.clone()
    return torch.linalg.solve_triangular(matrix, values, upper=False, left=left)


def _order(energy: Tensor, formats: Iterable[Format]) -> tuple[Tensor, list[int]]:
    formats = list(formats)
    columns = energy.shape[1]
    order = energy.argsort(dim=1, descending=True, stable=True).flip(1)
    if (run := max((format.run_width for format in formats), default=1)) > 1:  # a run keeps its own order
        order = energy.unflatten(1, (-1, run)).mean(2).repeat_interleave(run, 1).argsort(dim=1, stable=True)
    widths = {format.group_width(columns) for format in formats if format.has_choices}
    whole_groups = sorted(width for width in widths if columns % width == PANEL % width == 0)
    for width in whole_groups:
        ranks = energy.unflatten(1, (-1, width)).mean(2).argsort(dim=1, stable=True).argsort()
        order = order.gather(1, ranks.gather(1, order // width).argsort(dim=1, stable=True))
    return order, whole_groups


def _permute(stack: Tensor, order: Tensor) -> None:
    at_once = max(1, _PERMUTED_AT_ONCE // order.numel())
    matrices = torch.arange(len(order), device=order.device)
    for rows in stack.split(at_once, 1):
        rows.copy_(_with_columns(rows, order))
    for columns in stack.split(at_once, 2):
        columns.copy_(columns[matrices[:, None], order])


def _with_columns(stack: Tensor, order: Tensor) -> Tensor:
    return stack.gather(2, order[:, None].expand_as(stack))


def _ridge(energy: Tensor) -> Tensor:
    """Returns a damping in proportion to each column, as a few may dwarf the rest, with a floor for dead columns."""
    median = energy.sort().values[:, (energy.shape[1] - 1) // 2, None]  # `median` is not repeatable on CUDA
    return energy + _FLOOR * torch.maximum(median, 1e-4 * energy.mean(1, keepdim=True))


def _factorize_in_place(stack: Tensor, ridge: Tensor) -> Tensor:
    """Overwrites the damped Hessians with their Cholesky factors, and returns whether each one succeeded."""
    diagonal = stack.diagonal(0, 1, 2).add_(ridge)
    failures = []
    for block in spans(stack.shape[1], BLOCK):
        done = slice(block.start)
        from_here = slice(block.start, None)
        below = slice(block.stop, None)
        if block.start:
            add_product(stack[:, from_here, block], stack[:, from_here, done], stack[:, block, done].mT, -1)
        corner, failure = torch.linalg.cholesky_ex(stack[:, block, block].contiguous())
        stack[:, block, block] = corner
        if block.stop < stack.shape[1]:
            stack[:, below, block] = product(stack[:, below, block], _inverse(corner).mT)
        failures.append(failure)
    return ~torch.stack(failures).any(0) & diagonal.square().sum(1).isfinite()


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return solve_lower(lower, identity.expand_as(lower))
