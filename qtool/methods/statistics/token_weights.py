"""How much an error at each token counts, as [tokens, 1]."""

import torch
from torch import Tensor

from qtool.model.block import Call
from qtool.model.trace import first_argument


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
