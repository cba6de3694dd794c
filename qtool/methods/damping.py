"""Chooses a Hessian's damping by a rule, so that it is factorized only once.

A Hessian's sampling error grows with its columns per token. That matters less where the columns are strongly
correlated, which a small sample of the columns shows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.devices import to_device
from qtool.methods.cholesky import LEAST_DAMPING, DenseFactor, factorize
from qtool.methods.token_weights import capping_weights
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.sampling import spread

_STRENGTH = 4  # half or twice this changes a layer's error on unseen text by a few percent
_SAMPLED_COLUMNS = 256
_TOKENS_FOR_A_SAMPLED_COLUMN = 4
UNIFORM_TOKENS = 8
"""The number of uniform pseudo-tokens that are added, since a few real ones misjudge even which columns are large."""
TIED_DAMPING = 1.0
"""The least damping for a tied embedding. In a lookup all columns count alike, and less damping would harm that."""


class ClippedHessianStats(NamedTuple):
    """The parts of a Hessian that set its damping, with massive activations clipped."""

    energy: Tensor  # the diagonal
    corner: Tensor  # the Hessian of a sample of the columns

    @classmethod
    def of(cls, rows: Tensor) -> "ClippedHessianStats":
        if len(rows):  # an attention sink recurs on any text, and damping in proportion to it would give up on it
            rows = rows * capping_weights(rows).square().to(rows.dtype)
        sample = rows[:, spread(rows.shape[1], _SAMPLED_COLUMNS)].float().contiguous()
        corner = sample.T @ sample
        return cls(rows.square_().sum(0, dtype=torch.float32), corner)

    def add(self, other: "ClippedHessianStats", share: float = 1) -> None:
        for own, more in zip(self, other, strict=True):
            own.add_(more, alpha=share)


def damped_factor(
    hessians: Tensor,
    tokens: Sequence[float],
    clipped: Sequence[ClippedHessianStats],
    formats: Iterable[Format] = (),
    least: float = LEAST_DAMPING,
) -> DenseFactor:
    """Damps and factorizes a stack of Hessians in place, given the number of tokens behind each."""
    columns = hessians.shape[-1]
    diagonal = hessians.diagonal(0, 1, 2)
    energy, corners = map(torch.stack, zip(*clipped, strict=True))
    counts = torch.tensor([[max(1, each)] for each in tokens], dtype=hessians.dtype, device="cpu")
    counts = to_device(counts, hessians.device)
    dampings = (_unexplained_shares(corners, counts) * (_STRENGTH * columns) / counts).clamp(min=least)
    uniform = energy.sort().values[:, columns // 2, None] * UNIFORM_TOKENS / counts
    diagonal += uniform
    # The least damping is still of the whole diagonal, since it covers the floating-point errors of the summation.
    energy = torch.maximum(energy + uniform, diagonal * LEAST_DAMPING / dampings)
    return factorize(hessians, dampings[:, 0], formats, energy=energy, overwrite=True)


def _unexplained_shares(hessians: Tensor, tokens: Tensor) -> Tensor:
    """Returns the share of a column's energy that earlier columns do not explain, as a geometric mean of later ones."""
    scales = hessians.diagonal(0, 1, 2).clamp(min=SMALLEST_NORMAL).rsqrt()
    correlations = hessians * scales[:, None] * scales[:, :, None]
    correlations.diagonal(0, 1, 2).fill_(1 + LEAST_DAMPING)
    lower, failures = torch.linalg.cholesky_ex(correlations)
    # By chance alone, k columns explain k of the tokens.
    earlier = torch.arange(lower.shape[1], device=lower.device)
    shares = lower.diagonal(0, 1, 2).square() / (1 - earlier / tokens)
    usable = (tokens / _TOKENS_FOR_A_SAMPLED_COLUMN).clamp(max=len(earlier))
    counted = ((usable / 2).floor() <= earlier) & (earlier < usable)
    logs = shares.log().where(counted, 0).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
    return logs.exp().where(failures[:, None] == 0, 1)
