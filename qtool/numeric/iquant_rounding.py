"""Rounds runs of eight weights together onto the entries of an i-quant's codebook.

This is GPTQ by blocks, as in QuIP# (Tseng et al.): a run's error is pushed onto the runs that remain. The torch form
is a matrix product with the codebook. The fused one adds in another order, so they may break a near tie differently.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL, Choices
from qtool.numeric.kernels import fusing
from qtool.numeric.lattice import RUN, IQuantCodebook, Signs

_COSTS_AT_ONCE = 1 << 26


class Rounded(NamedTuple):
    values: Tensor
    choice: Tensor
    """The index of the best candidate scale for each row, as [rows, 1]."""


def round_group(
    group: Tensor, feedback: Tensor, lower: Tensor, pivots: Tensor, choices: Choices, codebook: IQuantCodebook
) -> Rounded:
    """Runs GPTQ over one i-quant group, last run first, with each candidate scale, and keeps each row's best.

    `feedback`, `lower` and `pivots` are as for `level_rounding.round_panel`, within this group.
    """
    costs = pivots / pivots.max().clamp(min=SMALLEST_NORMAL)
    own_run = torch.arange(len(lower), device=lower.device) // RUN
    lower = lower.tril(-1)
    # An error also moves the columns of its own run, which are rounded with it and cannot answer.
    importance = costs + lower.square().where(own_run == own_run[:, None], 0) @ costs
    lengths = importance.view(-1, len(codebook.entries)) @ codebook.entries.square()
    shared = lower, costs, importance, lengths, codebook.entries
    by_row = group, feedback, choices.scales, choices.offsets
    if fusing.is_fused(group):
        found = group.new_empty(len(group), group.shape[1] + 1)
        unrolled = (0,) * len(codebook.entries)
        fusing.fused("round_runs", found, *by_row, *shared, unrolled, int(codebook.signs), module="iquants_on_cpu")
        return Rounded(found[:, :-1], found[:, -1:].long())
    height = max(1, _COSTS_AT_ONCE // (choices.scales.shape[1] * RUN * codebook.entries.shape[1]))
    bands = zip(*(each.split(height) for each in by_row), strict=True)
    rounded = [
        _round_in_torch(own, fed, scales, offsets, *shared, codebook.signs) for own, fed, scales, offsets in bands
    ]
    return Rounded(*map(torch.cat, zip(*rounded, strict=True)))


def round_nearest(groups: Tensor, choices: Choices, codebook: IQuantCodebook) -> Rounded:
    """Rounds groups to their nearest codebook entries (RTN), with no error feedback and no importance weights."""
    identity = torch.eye(groups.shape[1], device=groups.device)
    return round_group(groups, torch.zeros_like(groups), identity, identity.diagonal(), choices, codebook)


def _round_in_torch(
    group: Tensor,
    feedback: Tensor,
    scales: Tensor,
    offsets: Tensor,
    lower: Tensor,
    costs: Tensor,
    importance: Tensor,
    lengths: Tensor,
    entries: Tensor,
    signs: Signs,
) -> Rounded:
    scales = scales[..., None]
    offsets = offsets[..., None]
    weights = group[:, None]
    fed = feedback[:, None].repeat(1, scales.shape[1], 1)
    values = torch.empty_like(fed)
    parts = RUN // len(entries)
    identity = torch.eye(RUN, device=group.device)
    for start in reversed(range(0, group.shape[1], RUN)):
        run = slice(start, start + RUN)
        own_parts = slice(start // len(entries), start // len(entries) + parts)
        inverse = torch.linalg.solve_triangular(lower[run, run] + identity, identity, upper=False)
        targets = (weights[..., run] + fed[..., run] @ inverse - offsets) / scales
        values[..., run] = _nearest(targets, importance[run], lengths[own_parts], entries, signs) * scales + offsets
        fed += (weights[..., run] - values[..., run]) @ lower[run]
    choice = ((weights - values + fed).square() @ costs).argmin(1, keepdim=True)
    return Rounded(values.take_along_dim(choice[..., None], 1)[:, 0], choice)


def _nearest(targets: Tensor, importance: Tensor, lengths: Tensor, entries: Tensor, signs: Signs) -> Tensor:
    sizes = targets if signs == Signs.NONE else targets.abs()
    pulls = (sizes * importance).unflatten(-1, (-1, len(entries)))
    losses = lengths - 2 * pulls @ entries
    least, best = losses.min(-1)
    nearest = entries.T[best]
    if signs == Signs.EVEN:  # flip the cheapest sign to make the parity even
        with_a_flip, other = (losses + 4 * (pulls[..., None] * entries).amin(-2)).min(-1)
        flipped = entries.T[other]
        flipped = flipped.where(~_marks_least(pulls * flipped), -flipped)
        is_odd = (targets < 0).sum(-1, keepdim=True) % 2 == 1
        nearest = flipped.where((is_odd & _marks_least(with_a_flip - least))[..., None], nearest)
    nearest = nearest.flatten(-2)
    return nearest if signs == Signs.NONE else nearest.where(targets >= 0, -nearest)


def _marks_least(values: Tensor) -> Tensor:
    return torch.arange(values.shape[-1], device=values.device) == values.argmin(-1, keepdim=True)
