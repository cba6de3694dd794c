"""The search for a K format's whole numbers: how many shared steps each group's scale and minimum take.

A fitted line loses its fit when those are rounded, so the counts around it are tried as they will be stored.
The torch twin and the fused kernel add in one order, and give the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.kernels import fusing

_BAND_ROWS = 256


class Start(NamedTuple):
    """w = (q - zero) * count * step - minimum_count * minimum_step, each [rows, groups]."""

    counts: Tensor
    steps: Tensor
    minimum_counts: Tensor
    minimum_steps: Tensor


class Limits(NamedTuple):
    top: int
    zero: int
    most_steps: int


def search(groups: Tensor, costs: Tensor, start: Start, moves: Sequence[tuple[int, int]], limits: Limits) -> Tensor:
    """The two counts [2, rows, groups] with the least weighted squared error. Of equals, the first move wins.

    A move adds to the scale's count, slides the minimum to keep the range's centre, and then adds to that.
    """
    slides = (start.steps * (limits.top / 2) / start.minimum_steps).where(start.minimum_steps > 0, 0)
    origin = torch.stack([*start, slides])
    added = groups.new_tensor(moves).T
    if fusing.is_fused(groups):
        found = groups.new_empty(2, *groups.shape[:2])
        return fusing.fused("search_counts", found, groups, costs, origin, added, *limits)
    bands = zip(groups.split(_BAND_ROWS), origin.split(_BAND_ROWS, 1), strict=True)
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
