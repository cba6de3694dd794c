"""AWQ's scaling (Lin et al.): widen the input channels that carry large activations, so they round more finely.

A candidate s loses D = W - Q(W s) / s, and its output error is tr(D H Dᵀ). The search thus runs no forward pass,
and its cost does not depend on the number of tokens.
"""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from qtool.methods.compensated import DAMPINGS, factorize, round_compensated
from qtool.methods.work import Calibration, Work
from qtool.model.folds import Fold, find_folds, same_function
from qtool.model.trace import Wiring
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

_STEPS = 20
_COARSE_STRIDE = 3
_SAMPLED_ROWS = 512
"""One exponent is at stake, and this many rows of a layer settle it."""

Samples = list[tuple[Tensor, int, Format]]
"""For each consumer: some of its rows, how many rows each stands for, and its format."""


def scale_block(work: Work, wiring: Wiring, calibration: Calibration) -> None:
    notes = dict.fromkeys(work.hessians, "not scaled: nothing before it can absorb a scale")
    search = _best_before_compensation if calibration.rounded else _best_before_nearest
    scaled, applied = work.block, []
    for fold in find_folds(work.block, wiring, calibration.probe, calibration.seed):
        names = [layer.name for layer in fold.consumers]
        if (hessian := work.hessians.get(names[0])) is not None:
            scales, exponent = search(fold, _samples(work, fold), hessian)
            notes |= dict.fromkeys(names, "not scaled: no scaling beat none")
            if exponent:
                scales = fold.storable(work.block, scales)
                scaled = fold.apply(scaled, scales)
                applied.append((names, scales, f"scaled with exponent {exponent:g}, folded into {fold.producer}"))
    # The real scales reach further than the experiment's, and may meet a clamp that it did not.
    holds = bool(applied) and same_function(work.block, scaled, calibration.probe)
    for names, scales, note in applied:
        notes |= dict.fromkeys(names, note if holds else "not scaled: it would have changed the output")
        if holds:
            work.hessians[names[0]].div_(scales).div_(scales[:, None])
    if holds:
        work.block, work.rescaled = scaled, True
    for name, note in notes.items():
        work.log.note([name], note)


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
    gain = 0.0
    for rows, stride, number in samples:
        without = rows - round_compensated(rows, plain, number).decode()
        with_scales = rows - round_compensated(rows * scales, scaled, number).decode() / scales
        gain += stride * float((linear(without, hessian) * without - linear(with_scales, hessian) * with_scales).sum())
    return scales, exponent if gain > 0 else 0


def _search(fold: Fold, samples: Samples, importance: Tensor, cost: Callable[[Tensor], Tensor]) -> tuple[Tensor, float]:
    """The scales with the least cost, and the exponent behind them: 0 where no scaling beats none."""
    energy = fold.shared(importance)
    # The floor keeps a dead channel from stretching the range of the scales.
    sizes = energy.clamp(min=max(float(energy.median()) * 1e-2, float(energy.max()) * 1e-8, SMALLEST_NORMAL)).sqrt()
    sizes /= sizes.log().mean().exp()

    @cache
    def output_error(step: int) -> float:
        scales, total = sizes ** (step / _STEPS), 0.0
        for rows, stride, number in samples:
            scaled = rows * scales
            lost = number.residual(scaled, number.fit(scaled, importance / scales.square()))
            total += stride * float(cost(lost.div_(scales)))
        return total

    coarse = min(range(0, _STEPS, _COARSE_STRIDE), key=output_error)
    step = min(range(max(coarse - _COARSE_STRIDE + 1, 0), coarse + _COARSE_STRIDE), key=output_error)
    return sizes ** (step / _STEPS), step / _STEPS


def _samples(work: Work, fold: Fold) -> Samples:
    taken = {layer: spread(layer.rows, _SAMPLED_ROWS) for layer in fold.consumers if layer.name in work.formats}
    return [
        (work.matrix(layer)[rows].contiguous(), rows.step, work.formats[layer.name]) for layer, rows in taken.items()
    ]
