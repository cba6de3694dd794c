"""GPTQ for a language model's head, or the table that it is tied to, from the activations that leave the last block."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from qtool.common.team import ALONE, Team
from qtool.methods.cholesky import factorize
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.damping import Trial
from qtool.methods.log import Log, Shortfall
from qtool.methods.statistics.calibration import Flow
from qtool.methods.statistics.sums import LayerStatistics, SplitSums
from qtool.model.layers import Layer
from qtool.model.trace import first_argument
from qtool.numeric.format import Format, Quantized

_BAND_WEIGHTS = 1 << 22
_TIED_DAMPING = 1.0
"""A tied table is looked up too, and there all columns count alike. With less damping that side pays for the other."""


def round_head(layer: Layer, weight: Tensor, format: Format, flow: Flow, log: Log, team: Team = ALONE) -> Quantized:
    """`layer` is the head, or the embedding that it is tied to. It is not corrected for earlier layers' errors."""
    weight = layer.oriented(weight)
    sums = SplitSums(layer.columns, weight.device, len(flow.batches), team=team)
    for batch in flow.batches:
        call = flow.call(batch)
        sums.add(batch, first_argument(call.args, call.kwargs).flatten(0, -2))
    seen = LayerStatistics(*sums.totals(layer.name))
    best = Trial({layer.name: weight}, {layer.name: format}, seen).best_dampings()
    least = _TIED_DAMPING if layer.kind == "embedding" else 0
    hessian = seen.total.hessian
    factor = factorize(hessian, max(best.rounding, least), [format]) if best.rounding else None
    if factor is None:
        log.fall_short([layer.name], Shortfall.SINGULAR)
        return format.quantize(weight)
    if not best.beats_nearest:
        log.fall_short([layer.name], Shortfall.LOST_TO_NEAREST)
        return _in_bands(weight, format, lambda band: format.quantize(band, format.fit(band, hessian.diagonal())))
    log.note([layer.name], f"GPTQ with damping {factor.damping:g}")
    return _in_bands(weight, format, partial(round_gptq, factor=factor, format=format))


def _in_bands(weight: Tensor, format: Format, rounding: Callable[[Tensor], Quantized]) -> Quantized:
    return rounding(weight.float()) if format.spans_rows else format.in_bands(weight, rounding, _BAND_WEIGHTS)
