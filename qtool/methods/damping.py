"""Chooses how far GPTQ, and the correction for earlier layers' errors (GPTAQ, Qronos), trust the calibration data.

Both can overfit, so each gets its own damping: the one that does best on held-out tokens.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.methods.gptq import DAMPINGS, Dampings, Factor, factorize, round_gptq
from qtool.methods.log import Log, Shortfall
from qtool.methods.sums import Moments
from qtool.methods.yaqa import round_yaqa
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

SAMPLED_ROWS = 256


def round_with_best_damping(
    weights: Mapping[str, Tensor],
    formats: Mapping[str, Format],
    moments: tuple[Moments, Moments],
    output_factors: Mapping[str, Factor],
    log: Log,
    known: dict[str, Dampings],
) -> dict[str, Quantized]:
    """Round layers that share an input. The sums, to fit on and held out, are used up. The search adds to `known`."""
    (fitted, held_out), first = moments, next(iter(weights))
    if first not in known:
        known[first] = Trial(weights, formats, fitted, held_out).best_dampings()
    best, whole = known[first], fitted.absorb(held_out)
    factor = factorize(whole.hessian, best.rounding, [formats[name] for name in weights]) if best.rounding else None
    if factor is None:
        log.fall_short(weights, Shortfall.SINGULAR)
        return _nearest(weights, formats, None)
    if not best.beats_nearest:
        log.fall_short(weights, Shortfall.LOST_TO_NEAREST)
        return _nearest(weights, formats, whole.hessian.diagonal())

    correcting: Factor | None = factor
    if best.correction != best.rounding:
        correcting = factorize(whole.hessian, best.correction) if best.correction else None
    log.note(weights, f"GPTQ with damping {factor.damping:g}")
    if correcting:
        log.note(weights, f"corrected for the error of earlier layers, with damping {correcting.damping:g}")
    rounded = {}
    for name, weight in weights.items():
        target = weight + correcting.solve(whole.drifts[name]) if correcting else weight
        if name in output_factors:
            rounded[name] = round_yaqa(target, factor, output_factors[name], formats[name])
            log.note([name], "YAQA across its rows")
        else:
            rounded[name] = round_gptq(target, factor, formats[name])
    return rounded


class Trial:
    """Some rows of each layer, fitted on one part of the tokens and judged on the other.

    A loss is the squared error of the output, less what it would be with the float weights.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], formats: Mapping[str, Format], fitted: Moments, held_out: Moments
    ) -> None:
        self._formats, self._fitted, self._held_out = formats, fitted, held_out
        self._rows = {name: spread(len(weight), SAMPLED_ROWS) for name, weight in weights.items()}
        self._samples = {name: weights[name][rows].float().contiguous() for name, rows in self._rows.items()}

    def best_dampings(self) -> Dampings:
        """Each is the level past which more stops helping. The two searches share each factor, which is costly."""
        correction, targets, correction_loss = None, self._samples, math.inf
        rounding, best_factor, rounding_loss = None, None, math.inf
        correction_improves, rounding_improves = bool(self._fitted.drifts), True
        for level in DAMPINGS:
            factor = factorize(self._fitted.hessian, level)
            if factor is None:
                break
            corrected = self._corrected(factor) if correction_improves else {}
            rounded = self._rounded(self._samples, factor) if rounding_improves else {}
            losses = torch.stack([self._loss(corrected), self._loss(rounded, with_drift=False)]).tolist()
            if correction_improves := correction_improves and losses[0] < correction_loss:
                correction, targets, correction_loss = level, corrected, losses[0]
            if rounding_improves := rounding_improves and losses[1] < rounding_loss:
                rounding, best_factor, rounding_loss = level, factor, losses[1]
            del factor  # before the next is made
            if not (correction_improves or rounding_improves):
                break
        if correction_loss >= 0:
            correction, targets = None, self._samples
        # A tie counts as a loss: it means that no token was held out.
        wins = best_factor is not None and self._loss(self._rounded(targets, best_factor)) < self._nearest_loss()
        return Dampings(rounding, correction, bool(wins))

    def _nearest_loss(self) -> Tensor:
        rounded = _nearest(self._samples, self._formats, self._fitted.hessian.diagonal())
        return self._loss({name: quantized.decode() for name, quantized in rounded.items()})

    def _corrected(self, factor: Factor) -> dict[str, Tensor]:
        return {n: sample + factor.solve(self._fitted.drifts[n][self._rows[n]]) for n, sample in self._samples.items()}

    def _rounded(self, targets: dict[str, Tensor], factor: Factor) -> dict[str, Tensor]:
        return {name: round_gptq(target, factor, self._formats[name]).decode() for name, target in targets.items()}

    def _loss(self, candidates: dict[str, Tensor], *, with_drift: bool = True) -> Tensor:
        total = self._held_out.hessian.new_zeros(())
        for name, candidate in candidates.items():
            change, rows = candidate - self._samples[name], self._rows[name]
            pull = 2 * self._held_out.drifts[name][rows] if with_drift and self._held_out.drifts else 0
            total += rows.step * (linear(change, self._held_out.hessian) - pull).mul_(change).sum()
        return total


def _nearest(
    weights: Mapping[str, Tensor], formats: Mapping[str, Format], importance: Tensor | None
) -> dict[str, Quantized]:
    return {
        name: formats[name].quantize(weight, formats[name].fit(weight, importance)) for name, weight in weights.items()
    }
