"""GPTQ on the float model's diagonal-plus-low-rank Hessians, as a stage. It is the rounding of `--method fast`."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from qtool.methods.cholesky import LEAST_DAMPING, damping_ridge
from qtool.methods.damping import UNIFORM_TOKENS
from qtool.methods.gptq.algorithm import round_gptq, round_matrix
from qtool.methods.log import Log
from qtool.methods.low_rank import LowRankFactor, factorize_low_rank
from qtool.methods.stack import Stack
from qtool.methods.stage import Needs, Rounding
from qtool.methods.statistics.statistics import Statistics
from qtool.model.structure.sizes import ROUNDING_BYTES, Memory, Sizes
from qtool.numeric.format import Format, Quantized

_DAMPING = 0.1
_DAMPING_PER_RANK = 4
"""The damping for a rank equal to the number of tokens, where the low-rank part explains all of them by chance."""
_SINK_DAMPING = 1e-4
_LEAST_ENERGY = 1e-30
_BAND_WEIGHTS = 1 << 24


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


def low_rank_factor(statistics: Sequence[Statistics], formats: Iterable[Format] = ()) -> LowRankFactor:
    """Damps and factorizes the low-rank Hessians of layers with one shape."""
    diagonals, low_ranks, dampings = zip(*map(_damped, statistics), strict=True)
    return factorize_low_rank(torch.stack(diagonals), torch.stack(low_ranks), dampings, formats)


def _damped(statistics: Statistics) -> tuple[Tensor, Tensor, float]:
    """Returns D and U of the damped Hessian D + U Uᵀ, with the damping."""
    energy = statistics.diagonal
    nothing = energy.new_zeros(len(energy), 0)
    low_rank, sinks = (nothing if each is None else each for each in (statistics.low_rank, statistics.sinks))
    tokens = max(1, statistics.tokens)
    damping = max(_DAMPING, statistics.least_damping, _DAMPING_PER_RANK * low_rank.shape[1] / tokens)
    rest = (energy - low_rank.square().sum(1)).clamp(min=0) + damping * damping_ridge(energy[None])[0]
    rest += energy.sort().values[len(energy) // 2] * UNIFORM_TOKENS / tokens + _LEAST_ENERGY
    # A sink recurs on any text, so it is damped only for rounding errors. Those of a correction's sums are larger.
    rest += (LEAST_DAMPING if statistics.earlier_errors else _SINK_DAMPING) * sinks.square().sum(1)
    return rest, torch.cat([low_rank, sinks], 1), damping
