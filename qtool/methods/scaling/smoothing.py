"""Moves outliers between a layer's inputs and its weights, as SmoothQuant does, through the folds that AWQ uses.

Rounding costs a group about the square of its peak. Summed over the groups of the weights and of the inputs, that cost
is convex in the logarithms of the scales, so descent finds a scale for every channel where SmoothQuant has one
exponent. The true rounding error then says how far to follow them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.methods.scaling.awq import AwqScaling, Samples
from qtool.methods.stage import BlockStatistics, Needs
from qtool.model.block import Block
from qtool.model.folds import Fold
from qtool.numeric.format import SMALLEST_NORMAL, InputFormat
from qtool.numeric.products import linear

_STEPS = 40
_RATE = 0.25
_FARTHEST = 5.0  # bounds the natural log of a scale, or a dead channel's would diverge
_STRENGTHS = (0.5, 0.75, 1.0)
_WORTHWHILE = 0.98


class Smoothing(AwqScaling):
    needs = Needs.HESSIANS | Needs.INPUT_SAMPLES
    wording = "smoothed, for {:.0%} less error"

    def search(self, block: Block, fold: Fold, samples: Samples, statistics: BlockStatistics) -> tuple[Tensor, Tensor]:
        name = fold.consumers[0].name
        importance = statistics.importance[name]
        parts = [_weight_error(samples, importance)]
        if inputs := samples[0][2].inputs:
            parts.append(_input_error(inputs, *statistics.input_samples[name].weighted(name), samples))
        ones = torch.ones_like(importance)
        before = [part.true(ones) for part in parts]
        if not sum(before) > 0:
            return ones, ones.new_zeros(())
        logs = _descend(fold, parts, [error / sum(before) for error in before], ones)
        errors = {strength: sum(part.true((logs * strength).exp()) for part in parts) for strength in _STRENGTHS}
        strength = min(errors, key=errors.__getitem__)
        if not errors[strength] < _WORTHWHILE * sum(before):
            return ones, ones.new_zeros(())
        return (logs * strength).exp(), ones.new_full((), 1 - errors[strength] / sum(before))


@dataclass(frozen=True)
class _Part:
    """One source of error in a layer's output."""

    true: Callable[[Tensor], float]
    model: Callable[[Tensor], Tensor]
    """A differentiable estimate that is roughly proportional to the true error. Both are functions of the scales."""


def _descend(fold: Fold, parts: list[_Part], fractions: list[float], ones: Tensor) -> Tensor:
    factors = [
        fraction / max(float(part.model(ones)), SMALLEST_NORMAL)
        for part, fraction in zip(parts, fractions, strict=True)
    ]
    logs = torch.zeros_like(ones, requires_grad=True)
    optimizer = torch.optim.Adam([logs], _RATE, betas=(0.7, 0.9), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, _STEPS)
    for _ in range(_STEPS):
        with torch.enable_grad():
            scales = fold.shared(logs).clamp(-_FARTHEST, _FARTHEST).exp()
            costs = [factor * part.model(scales) for part, factor in zip(parts, factors, strict=True)]
            torch.stack(costs).sum().log().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    found = fold.shared(logs.detach()).clamp(-_FARTHEST, _FARTHEST)
    return found - found.median()


def _weight_error(weights: Samples, importance: Tensor) -> _Part:
    """Models the output error from rounding the weights, where an error in a column costs its `importance`."""
    sizes = [(rows.abs(), stride, format.group_width(rows.shape[1])) for rows, stride, format in weights]

    def true(scales: Tensor) -> float:
        total = 0.0
        costs = importance / scales.square()
        for rows, stride, format in weights:
            error = format.residual(rows * scales, format.fit(rows * scales, costs))
            total += stride * float(error.square_().sum(0) @ costs)
        return total

    def model(scales: Tensor) -> Tensor:
        costs = importance / scales.square()
        by_layer = [stride * _peak_costs(rows, scales, costs, width).sum() for rows, stride, width in sizes]
        return torch.stack(by_layer).sum()

    return _Part(true, model)


def _input_error(format: InputFormat, rows: Tensor, row_weights: Tensor, weights: Samples) -> _Part:
    """Models the output error from rounding the inputs, where each costs the energy of its column of weights."""
    matrix = torch.cat([sampled * stride**0.5 for sampled, stride, _ in weights])
    energy = matrix.square().sum(0)
    sizes = rows.abs()

    def true(scales: Tensor) -> float:
        scaled = rows / scales
        error = format.round(scaled, format.scale_for(float(scaled.abs().max()), torch.float32)).sub_(scaled)
        return float(linear(error.mul_(scales), matrix).square_().sum(1) @ row_weights)

    def model(scales: Tensor) -> Tensor:
        return _peak_costs(sizes, 1 / scales, energy * scales.square(), format.group_size or len(scales)) @ row_weights

    return _Part(true, model)


def _peak_costs(sizes: Tensor, gains: Tensor, costs: Tensor, width: int) -> Tensor:
    """Sums, for each row of `sizes * gains`, each group's squared peak times the cost of that group's columns."""
    sizes, gains, costs = (
        torch.nn.functional.pad(each, (0, -each.shape[-1] % width)).unflatten(-1, (-1, width))
        for each in (sizes, gains, costs)
    )
    # Found apart from the gradient, which then touches one number in each group.
    largest = (sizes * gains.detach()).argmax(-1, keepdim=True)
    columns = largest[..., 0] + width * torch.arange(len(gains), device=gains.device)
    peaks = sizes.gather(-1, largest)[..., 0] * gains.flatten().index_select(0, columns.flatten()).view_as(columns)
    return peaks.square() @ costs.sum(-1)
