"""Searches for a K-quant's integer sub-block scales and minimums, which count steps of the super-block's.

Rounding them spoils the least-squares fit, so the integers nearby are tried as they will be stored.
The torch code and the fused kernel add in the same order, and give the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.kernels import fusing

_BAND_WEIGHTS = 1 << 23  # on a GPU, each band takes over a hundred launches


class Start(NamedTuple):
    """A search's start, each part [rows, groups]: w = (q - zero) * count * step - minimum_count * minimum_step."""

    counts: Tensor
    steps: Tensor
    minimum_counts: Tensor
    minimum_steps: Tensor


class Limits(NamedTuple):
    top: int
    zero: int
    most_steps: int


def search(groups: Tensor, costs: Tensor, start: Start, moves: Sequence[tuple[int, int]], limits: Limits) -> Tensor:
    """Returns the integer scales and minimums [2, rows, groups] with the least weighted squared error.

    A move changes the scale, shifts the minimum to keep the range's centre, then changes that. Ties go to the first.
    """
    slides = (start.steps * (limits.top / 2) / start.minimum_steps).where(start.minimum_steps > 0, 0)
    origin = torch.stack([*start, slides])
    added = constants(tuple(moves), groups.device).T
    if fusing.is_fused(groups):
        found = groups.new_empty(2, *groups.shape[:2])
        return fusing.fused("search_counts", found, groups, costs, origin, added, *limits)
    height = max(1, _BAND_WEIGHTS // groups.shape[1:].numel())
    bands = zip(groups.split(height), origin.split(height, 1), strict=True)
    return torch.cat([_search_in_torch(band, costs, own, added, limits) for band, own in bands], 1)


def _search_in_torch(groups: Tensor, costs: Tensor, origin: Tensor, added: Tensor, limits: Limits) -> Tensor:
    count, step, minimum_count, minimum_step, slide = origin[..., None]
    counts = (count + added[0]).clamp(1, limits.most_steps)
    minimums = ((minimum_count + (counts - count) * slide).round() + added[1]).clamp(0, limits.most_steps)
    inverses = (counts * step).reciprocal()
    zeros = minimums * minimum_step * inverses + limits.zero
    totals = torch.zeros_like(counts)
    for column in range(groups.shape[2]):
        levels = groups[..., column, None] * inverses + zeros
        misses = levels.round().clamp(0, limits.top) - levels
        totals += misses * misses * costs[:, column, None]
    best = (totals * counts * counts).argmin(-1, keepdim=True)
    return torch.stack([counts.gather(-1, best), minimums.gather(-1, best)])[..., 0]
