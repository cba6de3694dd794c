"""Aims a layer past the errors made before it (as GPTAQ and Qronos do), and rounds it with compensation.

Both steps can overfit. How far each trusts the data is chosen apart, on tokens that were held aside.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.methods.compensated import DAMPINGS, Factor, factorize, round_compensated
from qtool.methods.two_sided import round_two_sided
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

SINGULAR = "nearest rounding, since its Hessian is singular at every damping"
LOST_TO_NEAREST = "nearest rounding, which won on tokens held aside"

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Moments:
    """Sums over some tokens, for layers with one input X."""

    hessian: Tensor
    """XᵀX"""
    drifts: dict[str, Tensor]
    """EᵀX for each layer, or empty where they are not to be aimed."""

    def absorb(self, other: "Moments") -> "Moments":
        """Adds `other`, and frees it: a wide layer's Hessian is among the largest things in memory."""
        self.hessian.add_(other.hessian)
        other.hessian.set_(torch.UntypedStorage(device=other.hessian.device))
        return Moments(self.hessian, {name: drift + other.drifts[name] for name, drift in self.drifts.items()})


def round_guarded(
    weights: Mapping[str, Tensor],
    formats: Mapping[str, Format],
    fitted: Moments,
    held: Moments,
    output_factors: Mapping[str, Factor],
) -> tuple[dict[str, Quantized], str, bool]:
    """Round layers that share an input, and use up the sums. Says how, and whether that was with compensation."""
    aim, damping, beats_nearest = Trial(weights, formats, fitted, held).outcome()
    whole = fitted.absorb(held)
    factor = factorize(whole.hessian, damping) if damping else None
    if factor is None or damping is None:
        return _nearest(weights, formats, None), SINGULAR, False
    if not beats_nearest:
        return _nearest(weights, formats, whole.hessian.diagonal()), LOST_TO_NEAREST, False
    aimer = factor if aim == damping else factorize(whole.hessian, aim) if aim else None
    targets = {name: weight + aimer.solve(whole.drifts[name]) if aimer else weight for name, weight in weights.items()}
    rounded = {
        name: round_two_sided(target, factor, output_factors[name], formats[name])
        if name in output_factors
        else round_compensated(target, factor, formats[name])
        for name, target in targets.items()
    }
    aimed = f", aimed with {aimer.damping:g}" if aimer else ""
    return rounded, f"compensated with damping {factor.damping:g}{aimed}", True


class Trial:
    """Some rows of each layer, fitted on one part of the tokens and judged on the other.

    A loss is the squared error of the output, less what it would be with the float weights.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], formats: Mapping[str, Format], fitted: Moments, held: Moments
    ) -> None:
        self._formats, self._fitted, self._held = formats, fitted, held
        self._rows = {name: spread(len(weight), _SAMPLED_ROWS) for name, weight in weights.items()}
        self._samples = {name: weights[name][rows].float().contiguous() for name, rows in self._rows.items()}

    def outcome(self) -> tuple[float | None, float | None, bool]:
        """The damping to aim with, the one to round with, and whether the two beat nearest rounding.

        Each is the level past which more stops helping. Only the best factor so far is kept.
        """
        aim, targets, aiming_loss, aiming = None, self._samples, math.inf, bool(self._fitted.drifts)
        damping, best, rounding_loss, rounding = None, None, math.inf, True
        for level in DAMPINGS:
            if not (aiming or rounding) or (factor := factorize(self._fitted.hessian, level)) is None:
                break
            if aiming and (aiming := (loss := self._judged(aimed := self._aimed(factor))) < aiming_loss):
                aim, targets, aiming_loss = level, aimed, loss
            if rounding:
                loss = self._judged(self._rounded(self._samples, factor), with_drift=False)
                if rounding := loss < rounding_loss:
                    damping, best, rounding_loss = level, factor, loss
            del factor
        if aiming_loss >= 0:
            aim, targets = None, self._samples
        # A tie counts as a loss: it means that no token was held aside.
        return aim, damping, best is not None and self._judged(self._rounded(targets, best)) < self._nearest_loss()

    def _nearest_loss(self) -> float:
        rounded = _nearest(self._samples, self._formats, self._fitted.hessian.diagonal())
        return self._judged({name: quantized.decode() for name, quantized in rounded.items()})

    def _aimed(self, factor: Factor) -> dict[str, Tensor]:
        return {n: sample + factor.solve(self._fitted.drifts[n][self._rows[n]]) for n, sample in self._samples.items()}

    def _rounded(self, targets: dict[str, Tensor], factor: Factor) -> dict[str, Tensor]:
        return {
            name: round_compensated(target, factor, self._formats[name]).decode() for name, target in targets.items()
        }

    def _judged(self, candidates: dict[str, Tensor], *, with_drift: bool = True) -> float:
        total = 0.0
        for name, candidate in candidates.items():
            change, rows = candidate - self._samples[name], self._rows[name]
            pull = 2 * self._held.drifts[name][rows] if with_drift and self._held.drifts else 0
            total += rows.step * float((linear(change, self._held.hessian) - pull).mul_(change).sum())
        return total


def _nearest(
    weights: Mapping[str, Tensor], formats: Mapping[str, Format], importance: Tensor | None
) -> dict[str, Quantized]:
    return {
        name: formats[name].quantize(weight, formats[name].fit(weight, importance)) for name, weight in weights.items()
    }
