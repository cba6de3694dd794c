"""GPTQ as a stage. Each layer also makes up for the error that the rounding of earlier layers left in its input."""

from collections.abc import Sequence

from qtool.methods.cholesky import LEAST_DAMPING
from qtool.methods.damping import damped_factor
from qtool.methods.factor import Factor
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.correction import Correction
from qtool.methods.gptq.low_rank_rounding import low_rank_factor
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.log import Fallback, Log
from qtool.methods.stack import Stack, stacked
from qtool.methods.stage import Needs, Rounding
from qtool.methods.statistics.statistics import Statistics
from qtool.numeric.format import Format, Quantized


class GptqRounding(Rounding):
    needs = Needs.QUANTIZED_INPUTS
    takes_output_factors = True
    takes_sketches = True

    def round(self, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log) -> dict[str, Quantized]:
        seen = [each for each in statistics if each]
        factor = factor_of(seen, [stack.formats[0] for stack in stacks])
        correction = Correction(factor, seen)
        rounded = dict[str, Quantized]()
        for stack in stacks:
            note_dampings(stack.names, factor, log)
            if correction.is_known:
                log.note(stack.names, "corrected for the error of earlier layers")
            if outputs := seen[0].output_factors.get(stack.names[0]):
                matrices = round_yaqa(correction.corrected(stack), factor, outputs, stack.formats)
                log.note(stack.names, "YAQA across its rows")
            else:
                matrices = round_gptq(correction.corrected(stack), factor, stack.formats)
            rounded |= zip(stack.names, matrices, strict=True)
        return rounded


def factor_of(statistics: Sequence[Statistics], formats: Sequence[Format], least: float = LEAST_DAMPING) -> Factor:
    """Damps and factorizes the Hessians of these statistics, and overwrites them."""
    if statistics[0].matrix is None:
        return low_rank_factor(statistics, formats)
    hessians = stacked([each.hessian for each in statistics])
    tokens = [each.tokens for each in statistics]
    return damped_factor(hessians, tokens, [each.clipped for each in statistics if each.clipped], formats, least)


def note_dampings(names: Sequence[str], factor: Factor, log: Log) -> None:
    for name, damping in zip(names, factor.dampings, strict=True):
        if damping:
            log.note([name], f"GPTQ with damping {damping:.2f}")
        else:
            log.fall_back([name], Fallback.SINGULAR)
