"""A recipe's stages, run on one block: transforms that keep its function, then rounding."""

from collections.abc import Iterator, Sequence

import torch

from qtool.methods.awq import scale_block
from qtool.methods.drift import TwoStreams
from qtool.methods.guard import round_guarded
from qtool.methods.hessians import gather_hessians
from qtool.methods.nearest import round_nearest
from qtool.methods.work import UNREACHED, Calibration, Flow, Work
from qtool.model.layers import Layer
from qtool.model.trace import Wiring, trace_wiring
from qtool.numeric.format import Quantized

TRANSFORMS = {"awq": scale_block}

_SURVEYED_BATCHES = 4
"""Compensated rounding gathers its own Hessians, so a transform's may come from this many micro-batches."""


@torch.no_grad()
def quantize_block(
    work: Work, transforms: Sequence[str], calibration: Calibration | None
) -> Iterator[tuple[Layer, Quantized]]:
    """Each rounded layer. Once they are all taken, `work.block` has the other tensors as the transforms left them."""
    waiting = {name: work.layers[name] for name in work.formats if work.layers[name].weight_key in work.block.tensors}
    if calibration:
        wiring = trace_wiring(work.block, work.layers, calibration.probe)
        if transforms:
            _gather(work, wiring, calibration)
        for name in transforms:
            TRANSFORMS[name](work, wiring, calibration)
        if calibration.rounded:
            work.hessians.clear()
            for layer, quantized in _compensated(work, wiring, calibration, calibration.rounded):
                yield waiting.pop(layer.name), quantized
        work.note(
            [n for n, layer in waiting.items() if layer.kind != "embedding" and n not in work.hessians], UNREACHED
        )
    for name, layer in waiting.items():
        yield layer, round_nearest(work.matrix(layer), work.hessians.get(name), work.formats[name])


def _gather(work: Work, wiring: Wiring, calibration: Calibration) -> None:
    flow = calibration.exact
    block = flow.prepared(work.block)
    with gather_hessians(work.block, wiring, work.formats, work.hessians):
        if calibration.rounded:
            for batch in flow.batches[:: -(-len(flow.batches) // _SURVEYED_BATCHES)]:
                block.run(flow.call(batch))
        else:
            flow.advance_with(lambda batch, call: block.run(call))


def _compensated(
    work: Work, wiring: Wiring, calibration: Calibration, rounded: Flow
) -> Iterator[tuple[Layer, Quantized]]:
    """In the order of the data flow, so that each set of layers sees, and makes up for, the rounding before it."""
    block = work.block
    streams = TwoStreams(block, wiring, calibration, rounded)
    for readers in wiring.readers:
        weights = {layer.name: work.matrix(layer) for layer in readers if layer.name in work.formats}
        if weights and (moments := streams.moments(block, weights, readers)):
            results, how = round_guarded(weights, work.formats, *moments)
            work.note(results, how)
            for name, quantized in results.items():
                layer = work.layers[name]
                dtype = block.tensors[layer.weight_key].dtype
                block = block.with_tensors(
                    {layer.weight_key: layer.oriented(quantized.decode()).to(dtype).contiguous()}
                )
                yield layer, quantized
    streams.advance(block)
