"""Computes the Cholesky factors of a stack of damped Hessians, with the columns in act-order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from qtool.common.devices import calibration_dtype
from qtool.methods.factor import Factor, act_order, spans
from qtool.numeric.format import Format
from qtool.numeric.products import add_product, product

BLOCK = 512  # the factorization and the solves go in blocks, so that nearly all of their work is matrix products
LEAST_DAMPING = 0.01
_COLUMNS_WORTH_BF16 = 1024
_FLOOR = 0.1
_RETRY_FACTOR = 5
_LAST_RETRY = 5.0
_PERMUTED_AT_ONCE = 1 << 23


@dataclass(frozen=True, kw_only=True)
class DenseFactor(Factor):
    """A full Hessian's factorization."""

    lower: Tensor
    """The unit lower-triangular L. Above its diagonal blocks lie remains of the Hessian, which nothing reads."""

    @property
    def panels(self) -> list[slice]:
        # On a CPU a product is the faster way to push errors on. On a GPU it is the launches that cost.
        return super().panels if self.lower.is_cpu else spans(self.order.shape[1], BLOCK)

    def corner(self, panel: slice) -> Tensor:
        return self.lower[:, panel, panel]

    def no_errors(self, rows: int) -> Tensor:
        return self.lower.new_empty(*self.order.shape, rows, dtype=self._feedback_dtype)

    def feedback(self, errors: Tensor, panel: slice) -> Tensor:
        return torch.bmm(self._shares[panel.start], errors[:, panel.stop :]).float()

    def add_errors(self, errors: Tensor, panel: slice, new: Tensor) -> None:
        if panel.start:
            errors[:, panel] = new

    @cached_property
    def _feedback_dtype(self) -> torch.dtype:
        """bf16 for a wide layer on a CPU that has it. Its noise is far below the error that the damping leaves."""
        is_worth_it = self.lower.is_cpu and self.order.shape[1] >= _COLUMNS_WORTH_BF16
        return calibration_dtype(self.lower.device) if is_worth_it else torch.float32

    @cached_property
    def _shares(self) -> dict[int, Tensor]:
        return {panel.start: self.lower[:, panel.stop :, panel].to(self._feedback_dtype).mT for panel in self.panels}

    def apart(self) -> list["DenseFactor"]:
        """Splits the stack into one factor for each matrix."""
        parts = zip(self.order[:, None], self.lower[:, None], self.pivots[:, None], self.dampings, strict=True)
        return [
            replace(self, order=order, lower=lower, pivots=pivots, dampings=[damping])
            for order, lower, pivots, damping in parts
        ]

    def ordered(self, stack: Tensor) -> Tensor:
        """Returns a copy of a [matrices, rows, columns] tensor, with the columns in act-order."""
        return _with_columns(stack, self.order)

    def unordered(self, stack: Tensor) -> Tensor:
        return _with_columns(stack, self.inverse_order)

    def solve(self, stack: Tensor) -> Tensor:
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
) -> DenseFactor:
    """Factorizes one Hessian or a stack, with more damping for a singular one. The order keeps `formats`' groups whole.

    The damping is in proportion to each column's `energy`, which is the diagonal unless it is given.
    With `overwrite`, the factor takes the place of the Hessians, which are among the largest things in memory.
    """
    stack = (hessians if overwrite else hessians.clone()).contiguous().view(-1, *hessians.shape[-2:])
    order, whole_groups = act_order(stack.diagonal(0, 1, 2), formats)
    ridge = damping_ridge((stack.diagonal(0, 1, 2) if energy is None else energy).gather(1, order))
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
    lower = stack.div_(roots[:, None])
    used = [level or None for level in used]
    return DenseFactor(order=order, lower=lower, pivots=roots.square(), dampings=used, whole_groups=whole_groups)


def solve_lower(matrix: Tensor, values: Tensor, *, left: bool = True) -> Tensor:
    """Solves a lower-triangular system. On MPS it copies first, since torch 2.11 ignores a slice's offset there."""
    if matrix.is_mps:
        matrix = matrix.clone()
        values = values.clone()
    return torch.linalg.solve_triangular(matrix, values, upper=False, left=left)


def _permute(stack: Tensor, order: Tensor) -> None:
    at_once = max(1, _PERMUTED_AT_ONCE // order.numel())
    matrices = torch.arange(len(order), device=order.device)
    for rows in stack.split(at_once, 1):
        rows.copy_(_with_columns(rows, order))
    for columns in stack.split(at_once, 2):
        columns.copy_(columns[matrices[:, None], order])


def _with_columns(stack: Tensor, order: Tensor) -> Tensor:
    return stack.gather(2, order[:, None].expand_as(stack))


def damping_ridge(energy: Tensor) -> Tensor:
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
