"""GPTQ as a stage. Each layer also makes up for the error that the rounding of earlier layers left in its input."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qtool.methods.cholesky import Factor, factorize
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.damping import Dampings, Trial, nearest
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.log import Log, Shortfall
from qtool.methods.stack import Stack
from qtool.methods.stage import Needs, Rounding
from qtool.methods.statistics.sums import LayerStatistics
from qtool.numeric.format import Format, Quantized


class _Factors(NamedTuple):
    rounding: Factor | None
    """None where the Hessian is singular at every damping."""
    correction: Factor | None = None
    beats_nearest: bool = False


class GptqRounding(Rounding):
    needs = Needs.QUANTIZED_INPUTS
    takes_output_factors = True

    def __init__(self) -> None:
        self._dampings: dict[str, Dampings] = {}
        """By the first of the layers that read one input. The models of a set share the search."""

    def round(
        self, stacks: Sequence[Stack], statistics: Sequence[LayerStatistics | None], log: Log
    ) -> dict[str, Quantized]:
        rounded: dict[str, Quantized] = {}
        for index, seen in enumerate(statistics):
            assert seen
            weights = {stack.names[index]: stack.matrix(index) for stack in stacks}
            formats = {stack.names[index]: stack.formats[index] for stack in stacks}
            factor, correction, beats_nearest = self._factors(weights, formats, seen, log)
            if not (factor and beats_nearest):
                rounded |= nearest(weights, formats, seen.total.hessian.diagonal() if factor else None)
                continue
            for name, weight in weights.items():
                target = weight + correction.solve(seen.total.error_products[name]) if correction else weight
                if name in seen.output_factors:
                    rounded[name] = round_yaqa(target, factor, seen.output_factors[name], formats[name])
                    log.note([name], "YAQA across its rows")
                else:
                    rounded[name] = round_gptq(target, factor, formats[name])
        return rounded

    def _factors(
        self, weights: Mapping[str, Tensor], formats: Mapping[str, Format], seen: LayerStatistics, log: Log
    ) -> _Factors:
        """Of the whole Hessian, with the dampings that do best on held-out tokens."""
        if (first := next(iter(weights))) not in self._dampings:
            self._dampings[first] = Trial(weights, formats, seen).best_dampings()
        best, hessian = self._dampings[first], seen.total.hessian
        factor = factorize(hessian, best.rounding, formats.values()) if best.rounding else None
        if factor is None or not best.beats_nearest:
            log.fall_short(weights, Shortfall.LOST_TO_NEAREST if factor else Shortfall.SINGULAR)
            return _Factors(factor)
        correction: Factor | None = factor
        if best.correction != best.rounding:
            correction = factorize(hessian, best.correction) if best.correction else None
        log.note(weights, f"GPTQ with damping {factor.damping:g}")
        if correction:
            log.note(weights, f"corrected for the error of earlier layers, with damping {correction.damping:g}")
        return _Factors(factor, correction, beats_nearest=True)
