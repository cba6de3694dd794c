"""How far to trust a Hessian. A rule gives its damping, so that it is factorized only once.

Its errors grow with its columns for each token. They matter less where the columns explain much of each other, and a
small sample of the columns shows how much.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qtool.methods.cholesky import LEAST_DAMPING, Factor, factorize
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.sampling import spread

_STRENGTH = 4
"""Half or twice this changes a layer's error on unseen text by a few percent."""
_SAMPLED_COLUMNS, _TOKENS_FOR_A_SAMPLED_COLUMN = 256, 4
_UNIFORM_TOKENS = 8
"""A few tokens misjudge even which columns are large, so this many of one size in every column are added."""


def damped_factor(
    hessians: Tensor, tokens: Sequence[float], formats: Iterable[Format] = (), least: float = LEAST_DAMPING
) -> Factor:
    """Of a stack of Hessians, each of so many tokens. It overwrites them."""
    columns, energy = hessians.shape[-1], hessians.diagonal(0, 1, 2)
    counts = torch.tensor([[max(1, each)] for each in tokens], device="cpu").to(hessians, non_blocking=True)
    sample = spread(columns, _SAMPLED_COLUMNS)
    dampings = _unexplained_shares(hessians[:, sample, sample], counts) * (_STRENGTH * columns) / counts
    energy += energy.sort().values[:, columns // 2, None] * _UNIFORM_TOKENS / counts
    return factorize(hessians, dampings[:, 0].clamp(min=least), formats, overwrite=True)


def _unexplained_shares(hessians: Tensor, tokens: Tensor) -> Tensor:
    """Of a column's energy, by the columns before it, as a geometric mean over the later ones."""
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
