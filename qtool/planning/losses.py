"""The KL that each of a part's formats is expected to add to the whole model's, for a size budget to choose by."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.common.progress import tracked
from qtool.evaluation.error_prices import error_prices
from qtool.evaluation.sensitivity import Part, measure_parts
from qtool.model.layers import Layer
from qtool.model.streaming.gradients import NoGradient
from qtool.model.streaming.store import ActivationStore
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.sampling import spread
from qtool.planning.plan import Plan
from qtool.planning.survey import GRADIENT_WINDOWS, HESSIAN_WINDOWS, TRIAL_WINDOWS, WINDOW_LENGTH

_TRIAL_BITS = {"linear": 3, "embedding": 5, "head": 5}
"""Coarse enough to show on a few tokens, and fine enough that the KL is still in proportion to the error."""
_SAMPLED_LAYERS = 8
_SAMPLED_WEIGHTS = 1 << 16
_LEAST_SAMPLED_ROWS = 16
_LEFT_BY_CALIBRATION = 0.5
"""The share of the KL that scaling, and correcting for earlier layers' errors, leave in the blocks.

Compensation leaves about as much in the head, whose trial is rounded to nearest.
"""
_LEAST_KL = 1e-9


def measured_losses(
    plan: Plan, skeleton: Skeleton, formats: Mapping[Part, Sequence[Format]], store: ActivationStore
) -> dict[Part, list[float]]:
    """Gradients price the layers in the blocks. Tables, and parts that no gradient reaches, are rounded on trial."""
    assert plan.data.sensitivity_data
    weights = plan.model.weights
    windows = plan.data.sensitivity_data.ids
    compensates = plan.pipeline.compensates
    skeleton = skeleton.runnable(plan.execution.device, torch.float32)  # bf16's own noise would drown the smaller parts
    linear = dict.fromkeys(layer.name for part in formats for layer in part if layer.kind == "linear")
    # Flipped, so that the Hessians come from other windows than the gradients do.
    calibration = _spread(windows.flip(0), HESSIAN_WINDOWS) if compensates else None
    prices: dict[str, Tensor] = {}
    with suppress(NoGradient):
        prices = error_prices(skeleton, weights, linear, _short(windows, GRADIENT_WINDOWS), calibration, store)
    trials = {
        part: _trial_format(part, formats[part]) for part in formats if all(layer.name not in prices for layer in part)
    }
    tried = measure_parts(skeleton, weights, trials, _short(windows, TRIAL_WINDOWS)) if trials else {}
    losses = {}
    for part in tracked("Comparing the schemes", list(formats)):
        if part in tried:
            found = _scaled_from_trial(part, weights, formats[part], trials[part], tried[part])
        else:
            found = _priced(part, weights, formats[part], prices)
        if not all(map(math.isfinite, found)):
            raise InputError(f"Rounding {part[0].name} makes the outputs NaN. Leave it float with --skip.")
        is_compensated_head = compensates and part[0].name == skeleton.output_table
        is_helped = is_compensated_head or (part[0].kind == "linear" and plan.data.calibration)
        losses[part] = [loss * (_LEFT_BY_CALIBRATION if is_helped else 1) for loss in found]
    return losses


def _priced(part: Part, weights: Weights, formats: Sequence[Format], prices: Mapping[str, Tensor]) -> list[float]:
    """In a stack of experts, the costliest stand for all. One that got no token costs nothing."""
    totals = {layer: float(prices[layer.name].sum()) + _LEAST_KL for layer in part if layer.name in prices}
    sampled = sorted(totals, key=totals.__getitem__)[-_SAMPLED_LAYERS:]
    losses = torch.zeros(len(formats))
    for layer in sampled:
        rows = _sampled_rows(layer, weights)
        by_column = prices[layer.name]
        row_sizes = rows.square().mean(1, keepdim=True).clamp(min=SMALLEST_NORMAL)
        for index, format in enumerate(formats):
            # Given the columns' importance, a lattice would skip its search, and look worse than it is.
            errors = format.residual(rows, format.fit(rows)).square() / row_sizes
            losses[index] += errors.mean(0) @ (by_column + _LEAST_KL / layer.columns)
    return (losses * sum(totals.values()) / sum(totals[layer] for layer in sampled)).tolist()


def _scaled_from_trial(
    part: Part, weights: Weights, formats: Sequence[Format], tried: Format, kl: float
) -> list[float]:
    """By each format's squared weight error."""
    errors = [SMALLEST_NORMAL] * (1 + len(formats))
    for layer in part[:_SAMPLED_LAYERS]:
        rows = _sampled_rows(layer, weights)
        for index, format in enumerate([tried, *formats]):
            errors[index] += layer.rows * float(format.residual(rows, format.fit(rows)).square().mean())
    return [max(kl, _LEAST_KL) * error / errors[0] for error in errors[1:]]


def _trial_format(part: Part, formats: Sequence[Format]) -> Format:
    quick = (format for format in formats if format.run_width == 1)
    return min(quick, key=lambda format: abs(format.bits - _TRIAL_BITS[part[0].kind]))


def _sampled_rows(layer: Layer, weights: Weights) -> Tensor:
    taken = spread(layer.rows, max(_LEAST_SAMPLED_ROWS, _SAMPLED_WEIGHTS // layer.columns))
    return layer.oriented(weights(layer.weight_key))[taken].float().contiguous()


def _spread(windows: Tensor, count: int) -> Tensor:
    return windows[spread(len(windows), count)]


def _short(windows: Tensor, count: int) -> Tensor:
    """So many short windows: the starts of as many long ones, or where those are too few, more pieces of each."""
    length = min(WINDOW_LENGTH, windows.shape[1])
    chosen = _spread(windows, count)
    return chosen.unfold(1, length, length).transpose(0, 1).flatten(0, 1)[:count]
