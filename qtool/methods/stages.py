"""A recipe's stages, run on one block: transforms that keep its function, rounding, and tuning."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from qtool.errors import first_line, machine_faults
from qtool.methods.awq import scale_block
from qtool.methods.block_loss import BlockLoss
from qtool.methods.compensated import Factor
from qtool.methods.drift import TwoStreams
from qtool.methods.guard import round_guarded
from qtool.methods.hessians import gather_hessians
from qtool.methods.nearest import round_nearest
from qtool.methods.routed import expert_moments
from qtool.methods.tuning import tune_block
from qtool.methods.two_sided import output_factors
from qtool.methods.work import UNREACHED, Calibration, Flow, Stages, Work
from qtool.model.layers import Layer
from qtool.model.trace import Wiring, trace_wiring
from qtool.numeric.format import Quantized
from qtool.numeric.sampling import spread

TRANSFORMS = {"awq": scale_block}

_SURVEYED_BATCHES = 4
"""Compensated rounding gathers its own Hessians, so a transform's may come from this many micro-batches."""


@torch.no_grad()
def quantize_block(work: Work, stages: Stages, calibration: Calibration | None) -> Iterator[tuple[Layer, Quantized]]:
    """Each rounded layer. Once they are all taken, `work.block` has the other tensors as the stages left them."""
    waiting = {name: work.layers[name] for name in work.formats if work.layers[name].weight_key in work.block.tensors}
    if calibration:
        wiring = trace_wiring(work.block, work.layers, calibration.probe)
        if not calibration.rounded:
            for name, quantized in _nearest_experts(work, wiring, calibration):
                yield waiting.pop(name), quantized
        if stages.transforms:
            _gather(work, wiring, calibration)
        for name in stages.transforms:
            TRANSFORMS[name](work, wiring, calibration)
        if calibration.rounded:
            work.hessians.clear()
            for name, quantized in _compensated(work, stages, wiring, calibration, calibration.rounded).items():
                yield waiting.pop(name), quantized
        unreached = [name for name, layer in waiting.items() if layer.kind != "embedding" and name not in work.hessians]
        work.log.note(unreached, UNREACHED, fallback=True)
    for name, layer in waiting.items():
        weight = layer.oriented(work.block.tensors[layer.weight_key]).detach()
        yield layer, round_nearest(weight, work.hessians.get(name), work.formats[name])


def _nearest_experts(work: Work, wiring: Wiring, calibration: Calibration) -> Iterator[tuple[str, Quantized]]:
    for weights, (fitted, held) in expert_moments(work, work.block, wiring, calibration.exact, calibration.scratch):
        hessian = fitted.absorb(held).hessian
        for name, weight in weights.items():
            yield name, round_nearest(weight, hessian, work.formats[name])
    calibration.scratch.clear()


def _gather(work: Work, wiring: Wiring, calibration: Calibration) -> None:
    flow = calibration.exact
    block = flow.prepared(work.block)
    with gather_hessians(work.block, wiring, work.formats, work.hessians):
        if calibration.rounded:
            for batch in flow.batches[spread(len(flow.batches), _SURVEYED_BATCHES)]:
                block.run(flow.call(batch))
        else:
            flow.advance_with(lambda batch, call: block.run(call))


def _compensated(
    work: Work, stages: Stages, wiring: Wiring, calibration: Calibration, rounded: Flow
) -> dict[str, Quantized]:
    """In the order of the data flow, so that each set of layers sees, and makes up for, the rounding before it."""
    block = work.block
    finished: dict[str, Quantized] = {}
    factors = _output_factors(work, wiring, calibration) if stages.two_sided else {}
    streams = TwoStreams(block, wiring, calibration, rounded, keep_outputs=stages.tuning_steps > 0)
    for readers in wiring.readers:
        weights = {layer.name: work.matrix(layer) for layer in readers if layer.name in work.formats}
        if weights and (moments := streams.moments(block, weights, readers)):
            results, how, compensated = round_guarded(weights, work.formats, *moments, factors)
            work.log.note(results, how, fallback=not compensated)
            work.log.note([name for name in results if compensated and name in factors], "across its rows too")
            block = work.decoded(block, results)
            finished |= results
            del moments  # before the next are gathered
    for weights, moments in expert_moments(work, block, wiring, rounded, calibration.scratch):
        results, how, compensated = round_guarded(weights, work.formats, *moments, {})
        work.log.note(results, how, fallback=not compensated)
        finished |= results
    if wiring.experts:
        block = work.decoded(work.block, finished)
        streams.forget_parts()
    if stages.tuning_steps and finished:
        with _needing_gradients(work, finished, "not tuned"):
            finished = tune_block(work, finished, BlockLoss(streams, rounded), stages.tuning_steps, calibration.seed)
        block = work.decoded(work.block, finished)
        streams.forget_parts()
    streams.advance(block)
    return finished


def _output_factors(work: Work, wiring: Wiring, calibration: Calibration) -> dict[str, Factor]:
    """A layer that adds to the residual stream has none: within the block, all its outputs count alike."""
    ran = (layer.name for readers in wiring.readers for layer in readers if layer.name in work.formats)
    names = [name for name in ran if name not in wiring.writers and work.formats[name].group_rows == 1]
    with _needing_gradients(work, names, "rows rounded apart"):
        return output_factors(work, names, calibration.exact, calibration.seed)
    return {}


@contextmanager
def _needing_gradients(work: Work, names: Collection[str], outcome: str) -> Iterator[None]:
    try:
        with machine_faults():
            yield
    except RuntimeError as error:  # autograd's word for an operation with no derivative, or one done in place
        work.log.note(names, f"{outcome}: {first_line(error)}")
