"""Compensated rounding of a language model's head, from the activations that leave the last block."""

from functools import partial

from torch import Tensor

from qtool.methods.compensated import factorize, round_compensated
from qtool.methods.guard import LOST_TO_NEAREST, SINGULAR, Moments, Trial
from qtool.methods.hessians import check_finite
from qtool.methods.holdout import first_held_row
from qtool.methods.work import Flow, Log
from qtool.model.layers import Layer
from qtool.model.trace import first_argument
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import Gram

_BAND_WEIGHTS = 1 << 22
_TIED_DAMPING = 1.0
"""A tied table is looked up too, and there all columns count alike. With less damping that side pays for the other."""


def round_head(layer: Layer, weight: Tensor, number: Format, flow: Flow, log: Log) -> Quantized:
    """`layer` is the head, or the embedding that it is tied to. It is never aimed, so it needs no float stream."""
    weight = layer.oriented(weight)
    fitted, held = _moments(flow, weight, layer.name)
    _, damping, beats_nearest = Trial({layer.name: weight}, {layer.name: number}, fitted, held).outcome()
    least = _TIED_DAMPING if layer.kind == "embedding" else 0
    factor = factorize(fitted.absorb(held).hessian, max(damping, least)) if damping else None
    if factor is None or not beats_nearest:
        log.note([layer.name], LOST_TO_NEAREST if factor else SINGULAR, fallback=True)
        return number.quantize(weight)
    log.note([layer.name], f"compensated with damping {factor.damping:g}")
    return number.in_bands(weight, partial(round_compensated, factor=factor, number=number), _BAND_WEIGHTS)


def _moments(flow: Flow, weight: Tensor, name: str) -> tuple[Moments, Moments]:
    grams = [Gram(weight.shape[1], weight.device) for _ in range(2)]
    for batch in flow.batches:
        call = flow.call(batch)
        inputs = first_argument(call.args, call.kwargs).flatten(0, -2)
        split = first_held_row(batch, len(flow.batches), len(inputs))
        for gram, rows in zip(grams, inputs.tensor_split([split]), strict=True):
            if len(rows):
                gram.add(rows)
    fitted, held = (Moments(gram.total(), {}) for gram in grams)
    for part in (fitted, held):
        check_finite(part.hessian, name)
    return fitted, held
