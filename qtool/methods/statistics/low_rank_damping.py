"""Turns sketched statistics into a damped low-rank factor for GPTQ."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qtool.methods.cholesky import LEAST_DAMPING, damping_ridge
from qtool.methods.damping import UNIFORM_TOKENS
from qtool.methods.low_rank import LowRankFactor, factorize_low_rank
from qtool.methods.statistics.statistics import Statistics
from qtool.numeric.format import Format

_DAMPING = 0.1
_DAMPING_PER_RANK = 4
"""The damping for a rank equal to the number of tokens, where the low-rank part explains all of them by chance."""
_SINK_DAMPING = 1e-4
_LEAST_ENERGY = 1e-30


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
