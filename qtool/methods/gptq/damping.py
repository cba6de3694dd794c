"""Chooses how far GPTQ, and the correction for earlier layers' errors (GPTAQ, Qronos), trust the calibration data.

Both can overfit, so each gets its own damping: the one that does best on held-out tokens.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.methods.cholesky import DAMPINGS, Factor, factorize
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.statistics.sums import LayerStatistics
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

SAMPLED_ROWS = 256


class Dampings(NamedTuple):
    rounding: float | None
    """None where the Hessian is singular at every level."""
    correction: float | None
    """None where correcting for earlier errors does not help."""
    beats_nearest: bool


class Trial:
    """Some rows of each layer, fitted on one part of the tokens and judged on the other.

    A loss is the squared error of the output, less what it would be with the float weights.
    """

    def __init__(self, weights: Mapping[str, Tensor], formats: Mapping[str, Format], seen: LayerStatistics) -> None:
        assert seen.held_out
        self._formats, self._fitted, self._held_out = formats, seen.fitted, seen.held_out
        self._rows = {name: spread(len(weight), SAMPLED_ROWS) for name, weight in weights.items()}
        self._samples = {name: weights[name][rows].float().contiguous() for name, rows in self._rows.items()}

    def best_dampings(self) -> Dampings:
        """Each is the level past which more stops helping. The two searches share each factor, which is costly."""
        correction, targets, correction_loss = None, self._samples, math.inf
        rounding, best_factor, rounding_loss = None, None, math.inf
        correction_improves, rounding_improves = bool(self._fitted.error_products), True
        for level in DAMPINGS:
            factor = factorize(self._fitted.hessian, level)
            if factor is None:
                break
            corrected = self._corrected(factor) if correction_improves else {}
            rounded = self._rounded(self._samples, factor) if rounding_improves else {}
            losses = torch.stack([self._loss(corrected), self._loss(rounded, with_earlier_errors=False)]).tolist()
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
        rounded = nearest(self._samples, self._formats, self._fitted.hessian.diagonal())
        return self._loss({name: quantized.decode() for name, quantized in rounded.items()})

    def _corrected(self, factor: Factor) -> dict[str, Tensor]:
        products, rows = self._fitted.error_products, self._rows
        return {name: sample + factor.solve(products[name][rows[name]]) for name, sample in self._samples.items()}

    def _rounded(self, targets: dict[str, Tensor], factor: Factor) -> dict[str, Tensor]:
        return {name: round_gptq(target, factor, self._formats[name]).decode() for name, target in targets.items()}

    def _loss(self, candidates: dict[str, Tensor], *, with_earlier_errors: bool = True) -> Tensor:
        total, products = self._held_out.hessian.new_zeros(()), self._held_out.error_products
        for name, candidate in candidates.items():
            change, rows = candidate - self._samples[name], self._rows[name]
            cross_term = 2 * products[name][rows] if with_earlier_errors and products else 0
            total += rows.step * (linear(change, self._held_out.hessian) - cross_term).mul_(change).sum()
        return total


def nearest(
    weights: Mapping[str, Tensor], formats: Mapping[str, Format], importance: Tensor | None
) -> dict[str, Quantized]:
    return {
        name: formats[name].quantize(weight, formats[name].fit(weight, importance)) for name, weight in weights.items()
    }
