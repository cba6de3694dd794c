"""Aims a layer past the errors made before it (as GPTAQ and Qronos do), and rounds it with compensation.

Both steps can overfit. How far each trusts the data is chosen apart, on tokens that were held aside.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from torch import Tensor

from qtool.methods.compensated import DAMPINGS, Factor, factorize, round_compensated
from qtool.methods.two_sided import round_two_sided
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Moments:
    """Sums over some tokens, for layers with one input X."""

    hessian: Tensor
    """XᵀX"""
    drifts: dict[str, Tensor]
    """EᵀX for each layer."""

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.hessian + other.hessian, {n: drift + other.drifts[n] for n, drift in self.drifts.items()})


def round_guarded(
    weights: Mapping[str, Tensor],
    formats: Mapping[str, Format],
    fitted: Moments,
    held: Moments,
    output_factors: Mapping[str, Factor],
) -> tuple[dict[str, Quantized], str, bool]:
    """Round layers that share an input. Says how, and whether that was with compensation."""
    trial, whole = _Trial(weights, formats, fitted, held), fitted + held
    aim, damping = _first_minimum(trial.aiming_loss), _first_minimum(trial.rounding_loss)
    if aim and trial.aiming_loss(aim) >= 0:
        aim = None
    factor = factorize(whole.hessian, damping) if damping else None
    if factor is None or damping is None:
        return (
            _nearest(weights, formats, None),
            "nearest rounding, since its Hessian is singular at every damping",
            False,
        )
    if not trial.loss(aim, damping) < trial.nearest_loss():  # a tie too: it means that no token was held aside
        nearest = _nearest(weights, formats, whole.hessian.diagonal())
        return nearest, "nearest rounding, which won on tokens held aside", False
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


class _Trial:
    """Some rows of each layer, fitted on one part of the tokens and judged on the other.

    A loss is the squared error of the output, less what it would be with the float weights.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], formats: Mapping[str, Format], fitted: Moments, held: Moments
    ) -> None:
        self._formats, self._fitted, self._held = formats, fitted, held
        self._rows = {name: spread(len(weight), _SAMPLED_ROWS) for name, weight in weights.items()}
        self._samples = {name: weights[name][rows].contiguous() for name, rows in self._rows.items()}
        self._factor = lru_cache(maxsize=3)(partial(factorize, fitted.hessian))

    def aiming_loss(self, aim: float) -> float:
        return self._judged(self._targets(aim))

    def rounding_loss(self, damping: float) -> float:
        return self._judged(self._rounded(self._samples, damping), with_drift=False)

    def loss(self, aim: float | None, damping: float) -> float:
        return self._judged(self._rounded(self._targets(aim), damping))

    def nearest_loss(self) -> float:
        rounded = _nearest(self._samples, self._formats, self._fitted.hessian.diagonal())
        return self._judged({name: quantized.decode() for name, quantized in rounded.items()})

    def _targets(self, aim: float | None) -> dict[str, Tensor]:
        if aim is None or (factor := self._factor(aim)) is None:
            return self._samples
        return {n: sample + factor.solve(self._fitted.drifts[n][self._rows[n]]) for n, sample in self._samples.items()}

    def _rounded(self, targets: dict[str, Tensor], damping: float) -> dict[str, Tensor] | None:
        if (factor := self._factor(damping)) is None:
            return None
        return {
            name: round_compensated(target, factor, self._formats[name]).decode() for name, target in targets.items()
        }

    def _judged(self, candidates: dict[str, Tensor] | None, *, with_drift: bool = True) -> float:
        if candidates is None:
            return math.inf
        total = 0.0
        for name, candidate in candidates.items():
            change, rows = candidate - self._samples[name], self._rows[name]
            pull = 2 * self._held.drifts[name][rows] if with_drift else 0
            total += rows.step * float((linear(change, self._held.hessian) - pull).mul_(change).sum())
        return total


def _first_minimum(loss: Callable[[float], float]) -> float | None:
    """The damping past which more stops helping. None if the least of them gives no finite loss."""
    least, best = math.inf, None
    for damping in DAMPINGS:
        if not (found := loss(damping)) < least:
            break
        least, best = found, damping
    return best


def _nearest(
    weights: Mapping[str, Tensor], formats: Mapping[str, Format], importance: Tensor | None
) -> dict[str, Quantized]:
    return {
        name: formats[name].quantize(weight, formats[name].fit(weight, importance)) for name, weight in weights.items()
    }
