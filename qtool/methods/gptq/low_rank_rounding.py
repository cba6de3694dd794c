"""GPTQ on the float model's diagonal-plus-low-rank Hessians, as a stage. It is the rounding of `--method fast`."""

import math
from collections.abc import Sequence
from functools import partial

from qtool.methods.gptq.algorithm import round_gptq, round_matrix
from qtool.methods.log import Log
from qtool.methods.low_rank import LowRankFactor
from qtool.methods.stack import Stack
from qtool.methods.stage import Needs, Rounding
from qtool.methods.statistics.low_rank_damping import low_rank_factor
from qtool.methods.statistics.statistics import Statistics
from qtool.model.structure.sizes import ROUNDING_BYTES, Memory, Sizes
from qtool.numeric.format import Quantized

_BAND_WEIGHTS = 3 << 22


class LowRankRounding(Rounding):
    needs = Needs.MODEL_STATISTICS

    def round(self, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log) -> dict[str, Quantized]:
        factor = low_rank_factor([each for each in statistics if each], [stack.formats[0] for stack in stacks])
        rank = factor.low_rank.shape[2]
        rounded = dict[str, Quantized]()
        for stack in stacks:
            log.note(stack.names, f"GPTQ on a Hessian of rank {rank}" if rank else "scales searched with an imatrix")
            rounded |= zip(stack.names, _round_stack(stack, factor), strict=True)
        return rounded

    def memory(self, sizes: Sizes) -> Memory:
        has_experts = any(layer.expert for layer in sizes.layers)
        at_once = min(sizes.largest_matrix, math.inf if has_experts else _BAND_WEIGHTS)
        codes = 2 * sizes.block_weights  # and their packed form
        return Memory(sizes.stored_block_bytes + codes + ROUNDING_BYTES * int(at_once))


def _round_stack(stack: Stack, factor: LowRankFactor) -> list[Quantized]:
    format = stack.formats[0]
    if len(stack.names) > 1 or format.spans_rows:
        return round_gptq(stack.weights.float().contiguous(), factor, stack.formats)
    return [format.in_bands(stack.weights[0], partial(round_matrix, factor=factor, format=format), _BAND_WEIGHTS)]
