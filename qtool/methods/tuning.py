"""Tunes a rounded block by gradient descent, until its output is nearer the float model's.

What moves is what every layout can store: each weight's choice of level, the scales, and the norms and biases.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from qtool.common.team import Team
from qtool.methods.block_loss import BlockLoss
from qtool.methods.gradients import needing_gradients
from qtool.methods.log import Shortfall
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.model.block import Block
from qtool.model.effort import Effort, Workload
from qtool.model.layers import qualified
from qtool.model.sizes import Memory, Sizes
from qtool.numeric import level_rounding
from qtool.numeric.format import Quantized, as_divisors, ungrouped

_GAIN_RATE, _SHIFT_RATE = 1.5e-3, 0.04
_SHIFT_DECAY = 0.9
"""Pulls a shift back to zero, so that only a steady gradient, and not noise, takes a weight to another level."""
_DEFAULT_STEPS = 56
_BITS_THAT_A_GUIDE_EXHAUSTS = 4
"""There, tuning took half of a block's time and lowered its error by about 0.5%, on SmolLM2-135M."""
_BYTES_A_WEIGHT = 40
"""Its shift, Adam's two moments, gradients and copies."""


def gains_nothing(bits: Iterable[int]) -> bool:
    """For layers of these bits, after guided rounding."""
    return min(bits) >= _BITS_THAT_A_GUIDE_EXHAUSTS


class BlockTuning(Stage):
    needs = Needs.DATA | Needs.QUANTIZED_STREAM | Needs.FLOAT_OUTPUTS

    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.block_weights * _BYTES_A_WEIGHT + sizes.graph_bytes, 2 * sizes.stream_bytes)

    def effort(self, work: Workload) -> Effort:
        if self.settings.is_guided and work.least_bits >= _BITS_THAT_A_GUIDE_EXHAUSTS:
            return Effort()
        step = 3 * work.forward(work.sizes.batch_tokens) + work.for_each_weight(1500)
        return (self.settings.tuning_steps or _DEFAULT_STEPS) * step + work.forward(work.sizes.total_tokens)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        unreached = set(task.log.layers_with(Shortfall.UNREACHED))
        names = [name for name in state.rounded if name not in unreached and task.layers[name].kind != "embedding"]
        if state.streams is None or not names:
            return state
        if task.data.guide and gains_nothing(task.formats[name].bits for name in names):
            task.log.note(names, "not tuned: at these bits, guided rounding leaves too little to gain")
            return state
        state.streams.forget_parts()
        with needing_gradients(task.log, names, Shortfall.NO_TUNING):
            return self._tuned(task, state, names, BlockLoss(state.streams, next(reversed(task.wiring.writers), None)))
        return state

    def _tuned(self, task: BlockTask, state: BlockState, names: list[str], loss: BlockLoss) -> BlockState:
        """Or `state` as it was, if tuning does no better on the held-out tokens."""
        rounded = {name: state.rounded[name] for name in names}
        block = task.decoded(state.block, {name: state.rounded[name] for name in state.rounded.keys() - names})
        block = block.with_serving(state.serving)
        matrices = {name: _Matrix(quantized) for name, quantized in rounded.items()}
        parameters = (qualified(block.name, name) for name, _ in block.module.named_parameters())
        vectors = {key: block.tensors[key] for key in parameters if _is_float_vector(block.tensors[key])}
        gains = {
            key: torch.ones_like(vector, dtype=torch.float32, requires_grad=True) for key, vector in vectors.items()
        }
        with torch.enable_grad():
            _descend(task, block, matrices, gains, loss, self.settings.tuning_steps or _DEFAULT_STEPS)
        tuned = {name: matrix.settled() for name, matrix in matrices.items()}
        tuned_block = block.with_tensors({key: (vectors[key] * gains[key]).to(vectors[key].dtype) for key in gains})
        before = loss.held_out(task.decoded(block, rounded))
        after = loss.held_out(task.decoded(tuned_block, tuned))
        if not after < before:
            task.log.note(names, "not tuned: it did no better on held-out tokens")
            return state
        task.log.note(names, f"tuned, for {1 - after / before:.1%} less error in its block's output")
        return replace(
            state, block=tuned_block, rounded={**state.rounded, **tuned}, rescaled=state.rescaled or bool(gains)
        )


class _Matrix:
    """A rounded matrix, with a gain on each scale and a shift along the levels for each weight."""

    def __init__(self, quantized: Quantized) -> None:
        self._start, format = quantized, quantized.format
        self._levels = format.sorted_levels.to(quantized.codes.device)
        scales, offsets = (part[..., None] for part in format.scales_and_offsets(quantized.grid, len(quantized.codes)))
        steps = (format.grouped(quantized.decode()) - offsets) / as_divisors(scales)
        self._level_indices = torch.bucketize(steps, level_rounding.midpoints(self._levels), out_int32=True).short()
        self.shifts = torch.zeros_like(steps, requires_grad=True)
        self.gains = torch.ones_like(quantized.grid["scales"], dtype=torch.float32, requires_grad=True)

    def weight(self) -> Tensor:
        # The gradient passes straight through the rounding. Adam has no need of its true size.
        return self._on_grid(self._chosen_levels() + (self.shifts - self.shifts.detach()), self.gains)

    def settled(self) -> Quantized:
        format, grid = self._start.format, self._start.grid
        codes = format.encode(self._on_grid(self._chosen_levels(), 1.0), grid)
        return Quantized(format, codes, format.with_scales(grid, grid["scales"] * self.gains))

    def _chosen_levels(self) -> Tensor:
        level_indices = self.shifts.detach().round().int().add_(self._level_indices).clamp_(0, len(self._levels) - 1)
        return self._levels.index_select(0, level_indices.flatten()).view_as(level_indices)

    def _on_grid(self, levels: Tensor, gains: Tensor | float) -> Tensor:
        format, grid, (rows, columns) = self._start.format, self._start.grid, self._start.codes.shape
        scales, offsets = format.scales_and_offsets(grid | {"scales": grid["scales"].float() * gains}, rows)
        return ungrouped(torch.addcmul(offsets[..., None], levels, scales[..., None]), columns)


def _descend(
    task: BlockTask,
    block: Block,
    matrices: Mapping[str, _Matrix],
    gains: Mapping[str, Tensor],
    loss: BlockLoss,
    steps: int,
) -> None:
    def current() -> Block:
        weights = {task.layers[n].weight_key: task.layers[n].oriented(m.weight()) for n, m in matrices.items()}
        return block.with_tensors(weights | {key: block.tensors[key] * gain for key, gain in gains.items()})

    groups = [
        {"params": [*gains.values(), *(m.gains for m in matrices.values())], "lr": _GAIN_RATE, "weight_decay": 0},
        {"params": [m.shifts for m in matrices.values()], "lr": _SHIFT_RATE, "weight_decay": _SHIFT_DECAY},
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-18, fused=True)  # a weight's gradient may be far below the usual eps
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in islice(_shuffled(loss.fitted_batches, task.data.seed), steps):
        loss.fitted(current(), batch).backward()
        if task.data.team.size > 1:
            _add_up_gradients(task.data.team, [each for group in optimizer.param_groups for each in group["params"]])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _add_up_gradients(team: Team, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is None:  # of an expert that only another process's tokens reach
            parameter.grad = torch.zeros_like(parameter)
        team.add_up([parameter.grad])


def _shuffled(batches: list[int], seed: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from (batches[index] for index in torch.randperm(len(batches), generator=generator))


def _is_float_vector(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.is_floating_point()
