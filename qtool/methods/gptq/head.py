"""GPTQ for a language model's head or tied embedding, from the activations that leave the last block."""

from functools import partial

from torch import Tensor

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.cholesky import LEAST_DAMPING
from qtool.methods.damping import TIED_DAMPING
from qtool.methods.gptq.algorithm import round_matrix
from qtool.methods.gptq.rounding import factor_of, note_dampings
from qtool.methods.log import Log
from qtool.methods.placement import rounding_device, statistics_on
from qtool.methods.statistics.accumulator import HessianAccumulator
from qtool.methods.statistics.source import Flow
from qtool.model.layers import Layer
from qtool.model.trace import first_argument
from qtool.numeric.format import Format, Quantized

_BAND_WEIGHTS = 1 << 23


def round_head(
    layer: Layer, weight: Tensor, format: Format, flow: Flow, log: Log, process_group: ProcessGroup = SINGLE_PROCESS
) -> Quantized:
    """Rounds the head, or its tied embedding, with GPTQ. It is not corrected for earlier layers' errors.

    The result is on the device that rounded it.
    """
    accumulator = HessianAccumulator(layer.columns, weight.device, process_group)
    for batch in flow.batches:
        call = flow.call(batch)
        accumulator.add(first_argument(call.args, call.kwargs).flatten(0, -2))
    least = TIED_DAMPING if layer.kind == "embedding" else LEAST_DAMPING
    device = rounding_device(weight.device)
    weight = layer.oriented(weight.to(device))
    factor = factor_of(statistics_on(device, [accumulator.statistics(layer.name)]), [format], least)
    note_dampings([layer.name], factor, log)
    rounding = partial(round_matrix, factor=factor, format=format)
    return rounding(weight.float()) if format.spans_rows else format.in_bands(weight, rounding, _BAND_WEIGHTS)
