"""How much an error at each token counts, as [tokens, 1]."""

import torch
from torch import Tensor

from qtool.model.block import Call
from qtool.model.trace import first_argument
from qtool.numeric.format import SMALLEST_NORMAL

_OVER_MOST_TOKENS = 2
_OVER_THE_MEDIAN = 30
"""A token is huge beyond either. Most is 95%; the median is for an expert that gets many of the huge ones."""


def capping_weights(rows: Tensor) -> Tensor:
    """In fp32. They bring the huge tokens down to the size of large ordinary ones, and are 1 for all others."""
    sizes = rows.norm(dim=1, keepdim=True, dtype=torch.float32).clamp(min=SMALLEST_NORMAL)
    ranked = sizes.sort(0).values
    most = ranked[int(0.95 * (len(rows) - 1))]
    median = ranked[(len(rows) - 1) // 2]
    limit = torch.minimum(_OVER_MOST_TOKENS * most, _OVER_THE_MEDIAN * median)
    return (limit / sizes).clamp(max=1)


def weights_by_size(hidden: Tensor) -> Tensor:
    """Whatever reads the residual stream normalises it, so an error there counts against the token's own size."""
    sizes = hidden.reshape(-1, hidden.shape[-1]).norm(dim=-1, keepdim=True, dtype=torch.float32).clamp(min=1e-30)
    return (sizes.median() / sizes).clamp(max=4).to(hidden.dtype)


def with_first_tokens(weights: Tensor | None, first_weight: float | None, call: Call, rows: Tensor) -> Tensor | None:
    """`weights`, or else ones, with `first_weight` for each window's first token if `rows` has one for each token."""
    hidden = first_argument(call.args, call.kwargs)
    if first_weight is None or hidden.dim() != 3 or hidden.shape[:2].numel() != len(rows):
        return weights
    weights = rows.new_ones(len(rows), 1) if weights is None else weights
    weights[:: hidden.shape[1]] = first_weight
    return weights
