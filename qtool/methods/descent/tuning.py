"""Tunes a rounded block by gradient descent, until its output is nearer the float model's.

What moves is what every layout can store: each weight's choice of level, the scales, and the norms and biases.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from qtool.methods.log import Log, Shortfall
from qtool.methods.stage import Refinement, RoundedBlock
from qtool.methods.statistics.block_loss import BlockLoss
from qtool.model.block import Block
from qtool.model.layers import Layer, qualified
from qtool.model.streaming.gradients import NoGradient
from qtool.model.structure.sizes import Memory, Sizes
from qtool.numeric import level_rounding
from qtool.numeric.format import Quantized, as_divisors, ungrouped

_GAIN_RATE, _SHIFT_RATE = 1.5e-3, 0.04
_SHIFT_DECAY = 0.9
"""Pulls a shift back to zero, so that only a steady gradient, and not noise, takes a weight to another level."""
DEFAULT_STEPS = 56
_LEAST_BITS_LEFT_UNTUNED = 4
"""After guided rounding to 4 bits, tuning took half of a block's time for 0.5% of its error, on SmolLM2-135M."""
_BYTES_A_WEIGHT = 40
"""Its shift, Adam's two moments, gradients and copies."""


def gains_nothing(bits: Iterable[int]) -> bool:
    """For layers of these bits, after guided rounding."""
    return min(bits) >= _LEAST_BITS_LEFT_UNTUNED


class BlockTuning(Refinement):
    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.block_weights * _BYTES_A_WEIGHT + sizes.graph_bytes)

    def refine(self, start: RoundedBlock, loss: BlockLoss, log: Log) -> RoundedBlock:
        unreached = set(log.layers_with(Shortfall.UNREACHED))
        names = [name for name in start.rounded if name not in unreached and start.layers[name].kind != "embedding"]
        if not names:
            return start
        if loss.is_guided and gains_nothing(start.rounded[name].format.bits for name in names):
            log.note(names, "not tuned: at these bits, guided rounding leaves too little to gain")
            return start
        try:
            tuned = _tuned(start, names, loss, self.steps or DEFAULT_STEPS)
        except NoGradient as error:
            log.fall_short(names, Shortfall.NO_TUNING, str(error))
            return start
        before, after = (loss.held_out(each.decoded(each.rounded)) for each in (start, tuned))
        if not after < before:
            log.note(names, "not tuned: it did no better on held-out tokens")
            return start
        log.note(names, f"tuned, for {1 - after / before:.1%} less error in its block's output")
        return tuned


def _tuned(start: RoundedBlock, names: list[str], loss: BlockLoss, steps: int) -> RoundedBlock:
    block = start.decoded(start.rounded.keys() - names)
    matrices = {start.layers[name]: _Matrix(start.rounded[name]) for name in names}
    parameters = (qualified(block.name, name) for name, _ in block.module.named_parameters())
    vectors = {key: block.tensors[key] for key in parameters if _is_float_vector(block.tensors[key])}
    gains = {key: torch.ones_like(vector, dtype=torch.float32, requires_grad=True) for key, vector in vectors.items()}
    with torch.enable_grad():
        _descend(block, matrices, gains, loss, steps)
    return replace(
        start,
        block=start.block.with_tensors({key: (vectors[key] * gains[key]).to(vectors[key].dtype) for key in gains}),
        rounded={**start.rounded, **{layer.name: matrix.settled() for layer, matrix in matrices.items()}},
        rescaled=start.rescaled or bool(gains),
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
    block: Block, matrices: Mapping[Layer, _Matrix], gains: Mapping[str, Tensor], loss: BlockLoss, steps: int
) -> None:
    def current() -> Block:
        weights = {layer.weight_key: layer.oriented(matrix.weight()) for layer, matrix in matrices.items()}
        return block.with_tensors(weights | {key: block.tensors[key] * gain for key, gain in gains.items()})

    groups = [
        {"params": [*gains.values(), *(m.gains for m in matrices.values())], "lr": _GAIN_RATE, "weight_decay": 0},
        {"params": [m.shifts for m in matrices.values()], "lr": _SHIFT_RATE, "weight_decay": _SHIFT_DECAY},
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-18, fused=True)  # a weight's gradient may be far below the usual eps
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for batch in islice(loss.batches(), steps):
        loss.backward(current(), batch, parameters)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _is_float_vector(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.is_floating_point()
