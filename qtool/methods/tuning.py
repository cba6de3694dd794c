"""Tunes a rounded block by gradient descent, until its output is nearer the float model's.

What moves is what every layout can store: each weight's choice of level, the scales, and the norms and biases.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor

from qtool.methods.block_loss import BlockLoss
from qtool.methods.work import Work
from qtool.model.block import Block
from qtool.model.layers import qualified
from qtool.numeric import ladders
from qtool.numeric.format import SMALLEST_NORMAL, Quantized, ungrouped

_GAIN_RATE, _SHIFT_RATE = 1.5e-3, 0.04
_SHIFT_DECAY = 0.9
"""Pulls a shift back to zero, so that only a steady gradient, and not noise, takes a weight to another level."""


def tune_block(
    work: Work, rounded: dict[str, Quantized], loss: BlockLoss, steps: int, seed: int
) -> dict[str, Quantized]:
    """`rounded` after tuning, or as it was if that does no better on the tokens held aside."""
    matrices = {name: _Matrix(quantized) for name, quantized in rounded.items()}
    parameters = (qualified(work.block.name, name) for name, _ in work.block.module.named_parameters())
    vectors = {key: work.block.tensors[key] for key in parameters if _is_float_vector(work.block.tensors[key])}
    gains = {key: torch.ones_like(vector, dtype=torch.float32, requires_grad=True) for key, vector in vectors.items()}
    with torch.enable_grad():
        _descend(work, matrices, gains, loss, steps, seed)
    tuned = {name: matrix.settled() for name, matrix in matrices.items()}
    block = work.block.with_tensors({key: (vectors[key] * gain).to(vectors[key].dtype) for key, gain in gains.items()})
    before, after = loss.held(work.decoded(work.block, rounded)), loss.held(work.decoded(block, tuned))
    if not after < before:
        work.log.note(rounded, "not tuned: it did no better on tokens held aside")
        return rounded
    work.block, work.rescaled = block, work.rescaled or bool(gains)
    work.log.note(rounded, f"tuned, for {1 - after / before:.1%} less error in its block's output")
    return tuned


class _Matrix:
    """A rounded matrix, with a gain on each scale and a shift along the ladder for each weight."""

    def __init__(self, quantized: Quantized) -> None:
        self._start, number = quantized, quantized.format
        self._levels = number.ladder.to(quantized.codes.device)
        scales, offsets = (part[..., None] for part in number.ladder_grid(quantized.grid, len(quantized.codes)))
        steps = (number.grouped(quantized.decode()) - offsets) / scales.clamp(min=SMALLEST_NORMAL)
        self._rungs = torch.bucketize(steps, ladders.midpoints(self._levels), out_int32=True).short()
        self.shifts = torch.zeros_like(steps, requires_grad=True)
        self.gains = torch.ones_like(quantized.grid["scales"], dtype=torch.float32, requires_grad=True)

    def weight(self) -> Tensor:
        # The gradient passes straight through the rounding. Adam has no need of its true size.
        return self._on_grid(self._chosen_levels() + (self.shifts - self.shifts.detach()), self.gains)

    def settled(self) -> Quantized:
        number, grid = self._start.format, self._start.grid
        codes = number.encode(self._on_grid(self._chosen_levels(), 1.0), grid)
        return Quantized(number, codes, grid | {"scales": number.stored_scales(grid["scales"] * self.gains)})

    def _chosen_levels(self) -> Tensor:
        rungs = self.shifts.detach().round().int().add_(self._rungs).clamp_(0, len(self._levels) - 1)
        return self._levels.index_select(0, rungs.flatten()).view_as(rungs)

    def _on_grid(self, levels: Tensor, gains: Tensor | float) -> Tensor:
        number, grid, (rows, columns) = self._start.format, self._start.grid, self._start.codes.shape
        scales, offsets = number.ladder_grid(grid | {"scales": grid["scales"].float() * gains}, rows)
        return ungrouped(torch.addcmul(offsets[..., None], levels, scales[..., None]), columns)


def _descend(
    work: Work, matrices: Mapping[str, _Matrix], gains: Mapping[str, Tensor], loss: BlockLoss, steps: int, seed: int
) -> None:
    def current() -> Block:
        weights = {work.layers[n].weight_key: work.layers[n].oriented(m.weight()) for n, m in matrices.items()}
        return work.block.with_tensors(weights | {key: work.block.tensors[key] * gain for key, gain in gains.items()})

    groups = [
        {"params": [*gains.values(), *(m.gains for m in matrices.values())], "lr": _GAIN_RATE, "weight_decay": 0},
        {"params": [m.shifts for m in matrices.values()], "lr": _SHIFT_RATE, "weight_decay": _SHIFT_DECAY},
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-18, fused=True)  # a weight's gradient may be far below the usual eps
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in islice(_shuffled(loss.fitted_batches, seed), steps):
        loss.fitted(current(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _shuffled(batches: list[int], seed: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from (batches[index] for index in torch.randperm(len(batches), generator=generator))


def _is_float_vector(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.is_floating_point()
