"""AWQ's scaling (Lin et al.): widen the input channels that carry large activations, so they round more finely.

A candidate s loses D = W - Q(W s) / s, and its output error is tr(D H Dᵀ). The search thus runs no forward pass,
and its cost does not depend on the number of tokens.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qtool.methods.gptq import DAMPINGS, factorize, round_gptq
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.model.block import Block
from qtool.model.effort import Effort, Workload
from qtool.model.folds import Fold, find_folds, same_function
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.constants import constants
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

_STEPS = 20
_COARSE_STRIDE, _NEAR = 3, (-1, 1)
_SAMPLED_ROWS = 256
"""One exponent is at stake, and this many rows of a layer settle it."""

Samples = list[tuple[Tensor, int, Format]]
"""For each consumer: some of its rows, how many rows each stands for, and its format."""
Search = Callable[[Fold, Samples, Tensor], tuple[Tensor, str] | None]
"""Given the consumers' Hessian too: the scales and what to call them, or None if none help."""


class AwqScaling(Stage):
    needs = Needs.DATA | Needs.HESSIANS

    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.calibrating_bytes, sizes.stream_bytes)

    def effort(self, work: Workload) -> Effort:
        candidates = len(range(0, _STEPS, _COARSE_STRIDE)) + len(_NEAR)
        search = candidates * work.for_sampled_weights(_SAMPLED_ROWS, 600) + work.for_each_weight(3000)
        if work.compensates:
            return search + 2 * work.factorizing + 4 * work.times_hessians(_SAMPLED_ROWS)
        return search + candidates * work.times_hessians(_SAMPLED_ROWS)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        search = self.searcher(task, state)
        notes = dict.fromkeys(state.hessians, "not scaled: nothing before it can absorb a scale")
        scaled, applied, divisors = state.block, {}, dict(state.output_divisors)
        for fold in find_folds(state.block, task.wiring, task.data.probe, task.data.seed):
            names = tuple(layer.name for layer in fold.consumers)
            if names[0] not in state.hessians:
                continue
            if found := search(fold, _samples(task, state.block, fold), state.hessians[names[0]]):
                scales, description = found
                applied[names] = fold.storable(state.block, scales)
                scaled = fold.apply(scaled, applied[names])
                divisors[fold.producer] = divisors.get(fold.producer, 1) * fold.divisors(scaled, applied[names])
                notes |= dict.fromkeys(names, f"{description}, folded into {fold.producer}")
            else:
                notes |= dict.fromkeys(names, "not scaled: it rounds best with no AWQ scales")
        # The real scales reach further than those that tested each fold, and may meet a clamp that they did not.
        holds = bool(applied) and same_function(state.block, scaled, task.data.probe)
        for names, scales in applied.items():
            if holds:
                state.hessians[names[0]].div_(scales).div_(scales[:, None])
            else:
                notes |= dict.fromkeys(names, "not scaled: it would have changed the output")
        for name, note in notes.items():
            task.log.note([name], note)
        return replace(state, block=scaled, output_divisors=divisors, rescaled=True) if holds else state

    def searcher(self, task: BlockTask, state: BlockState) -> Search:
        best = _best_before_compensation if Needs.QUANTIZED_STREAM in task.needs else _best_before_nearest

        def search(fold: Fold, samples: Samples, hessian: Tensor) -> tuple[Tensor, str] | None:
            scales, exponent = best(fold, samples, hessian)
            return (scales, f"AWQ scales with exponent {exponent:g}") if exponent else None

        return search


def _best_before_nearest(fold: Fold, samples: Samples, hessian: Tensor) -> tuple[Tensor, float]:
    return _search(fold, samples, hessian.diagonal(), lambda lost: linear(lost, hessian).mul_(lost).sum())


def _best_before_compensation(fold: Fold, samples: Samples, hessian: Tensor) -> tuple[Tensor, float]:
    """Here a column's error costs only what later columns cannot make up for. The winner must prove itself."""
    if (plain := factorize(hessian, DAMPINGS[0])) is None:
        return hessian.new_ones(len(hessian)), 0
    importance = plain.importance
    scales, exponent = _search(fold, samples, importance, lambda lost: lost.square_().sum(0) @ importance)
    if not exponent or (scaled := factorize((hessian / scales).div_(scales[:, None]), plain.damping)) is None:
        return scales, 0
    gain = hessian.new_zeros(())
    for rows, stride, format in samples:
        without = rows - round_gptq(rows, plain, format).decode()
        with_scales = rows - round_gptq(rows * scales, scaled, format).decode() / scales
        gain += stride * (linear(without, hessian) * without - linear(with_scales, hessian) * with_scales).sum()
    return scales, exponent if gain > 0 else 0


def _search(fold: Fold, samples: Samples, importance: Tensor, cost: Callable[[Tensor], Tensor]) -> tuple[Tensor, float]:
    """The scales with the least cost, and the exponent behind them: 0 where no scaling beats none."""
    energy = fold.shared(importance)
    # The floor keeps a dead channel from stretching the range of the scales.
    floor = torch.maximum(energy.median() * 1e-2, energy.max() * 1e-8).clamp(min=SMALLEST_NORMAL)
    sizes = energy.maximum(floor).sqrt()
    sizes /= sizes.log().mean().exp()

    def output_error(step: Tensor) -> Tensor:
        scales, total = sizes ** (step / _STEPS), sizes.new_zeros(())
        for rows, stride, format in samples:
            scaled = rows * scales
            lost = format.residual(scaled, format.fit(scaled, importance / scales.square()))
            total += stride * cost(lost.div_(scales))
        return total.nan_to_num(torch.inf)

    # The steps stay on the device, which is not waited for until the last is chosen.
    steps = torch.arange(0, _STEPS, _COARSE_STRIDE, dtype=torch.float32, device=sizes.device)
    errors = torch.stack([output_error(step) for step in steps])
    near = (steps.gather(0, errors.argmin()[None]) + constants(_NEAR, sizes.device)).abs()
    errors = torch.cat([errors, torch.stack([output_error(step) for step in near])])
    step = int(torch.cat([steps, near]).gather(0, errors.argmin()[None]))
    return sizes ** (step / _STEPS), step / _STEPS


def _samples(task: BlockTask, block: Block, fold: Fold) -> Samples:
    samples = []
    for name, weight in task.matrices(block, fold.consumers).items():
        rows = spread(len(weight), _SAMPLED_ROWS)
        samples.append((weight[rows].contiguous(), rows.step, task.formats[name]))
    return samples
