"""The work on one block, in order: measure, transform, and round each set of layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.methods.cholesky import Factor
from qtool.methods.fisher.output_hessians import output_factors
from qtool.methods.layer_sets import LayerSets
from qtool.methods.log import Fallback, Log
from qtool.methods.nearest import NearestRounding
from qtool.methods.pipeline import Pipeline
from qtool.methods.scaling.static_scales import static_scales
from qtool.methods.server import Server
from qtool.methods.stack import Stack
from qtool.methods.stage import BlockStatistics, Needs, RoundedBlock, Rounding
from qtool.methods.statistics.calibration import Flow
from qtool.methods.statistics.float_stream import FloatStream
from qtool.methods.statistics.two_streams import TwoStreams
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.serving import dynamic_roundings
from qtool.numeric.format import Format, Quantized


class Target(NamedTuple):
    """One model to round a block for. A set has several."""

    formats: Mapping[str, Format]
    """Of the layers to round. It may name those of other blocks too."""
    log: Log
    stream: Flow | None = None
    """The data through its earlier blocks as they were rounded, for a pipeline that compensates."""


@torch.no_grad()
def round_block(
    pipeline: Pipeline, floats: FloatStream, targets: Sequence[Target], server: Server
) -> Iterator[RoundedBlock]:
    """For each target in turn. What comes before the rounding is done once, for the first.

    It moves no stream on, but leaves the block's outputs in each.
    """
    shared_log = Log()
    start, factors = _before_rounding(pipeline, floats, targets[0]._replace(log=shared_log), server)
    record = floats.record(start.block) if pipeline.compensates else None
    for target in targets:
        target.log.extend(shared_log)
        formats = server.with_shared_scales(target.formats, start.block)
        streams = TwoStreams(record, target.stream, target is targets[-1]) if record and target.stream else None
        sets = LayerSets(start, formats, floats, streams, factors, target.log)
        for stacks, statistics in sets:
            own_log = Log()
            rounded = pipeline.rounding.round(stacks, statistics, own_log) if stacks else {}
            sets.add(_complete(rounded, stacks, pipeline.rounding), own_log)
            del stacks, statistics  # before the next are gathered
        result = _with_the_rest(pipeline, replace(start, rounded=sets.rounded), formats, server, target.log)
        if streams:
            sets.take_in({name: each for name, each in result.rounded.items() if name not in sets.rounded})
            streams.keep_outputs(sets.running)
        del sets
        yield result
    floats.finish()


@torch.no_grad()
def round_without_data(
    pipeline: Pipeline,
    block: Block,
    layers: Mapping[str, Layer],
    formats: Mapping[str, Format],
    server: Server,
    log: Log,
) -> RoundedBlock:
    """Those of the block's layers that have a format."""
    rounding = NearestRounding() if pipeline.rounding.needs else pipeline.rounding
    held = (key.removesuffix("weight").removesuffix(".") for key in block.tensors)
    own = {name: formats[name] for name in held if name in formats and layers[name].weight_key in block.tensors}
    own = server.with_shared_scales(own, block)
    rounded = dict[str, Quantized]()
    for name in own:
        stacks = [Stack.of(block, [layers[name]], own)]
        rounded |= _complete(rounding.round(stacks, [None], log), stacks, rounding)
    return RoundedBlock(block, layers, rounded, {})


def _complete(rounded: dict[str, Quantized], stacks: Sequence[Stack], stage: Rounding) -> dict[str, Quantized]:
    if missing := [name for stack in stacks for name in stack.names if name not in rounded]:
        raise LookupError(f"{type(stage).__name__}.round must return every matrix, and left out {missing[0]}.")
    return rounded


def _before_rounding(
    pipeline: Pipeline, floats: FloatStream, target: Target, server: Server
) -> tuple[RoundedBlock, Mapping[str, Factor]]:
    """The transformed block with its static scales, and YAQA's factors for its layers."""
    block = floats.block
    graph = floats.graph
    data = floats.calibration
    formats = server.with_shared_scales(target.formats, block)
    if Needs.HESSIANS in pipeline.needs and pipeline.compensates:
        floats.measure_importance(formats)
    elif Needs.HESSIANS in pipeline.needs:
        floats.measure_hessians(formats, on_every_batch=pipeline.needs == Needs.HESSIANS)
    output_divisors: dict[str, Tensor] = {}
    for transform in pipeline.transforms:
        samples = floats.input_samples(block) if Needs.INPUT_SAMPLES in transform.needs else {}
        statistics = BlockStatistics(
            graph, data.probe, data.seed, floats.importance, floats.hessians, samples, server.frozen
        )
        if transformed := transform.apply(block, formats, statistics, target.log):
            block = transformed.block
            for name, divisors in transformed.input_divisors.items():
                floats.divide_inputs(name, divisors)
            for name, divisors in transformed.output_divisors.items():
                output_divisors[name] = output_divisors.get(name, 1) * divisors
    serving = dynamic_roundings({name: formats[name] for name in block.submodules() if name in formats})
    if pipeline.has_static_scales:
        serving = {**serving, **static_scales(block, graph, formats, data, server, target.log)}
    factors = {}
    if pipeline.uses_yaqa and data.fisher:
        factors = output_factors(data.fisher, block, graph, formats, output_divisors)
    # A transform may decide on its own process's data, and all processes must go on with one result.
    changed = {key: tensor for key, tensor in block.tensors.items() if tensor is not floats.block.tensors.get(key)}
    changed, serving, factors = data.process_group.broadcast((changed, serving, factors))
    return RoundedBlock(floats.block.with_tensors(changed), floats.layers, {}, serving, bool(changed)), factors


def _with_the_rest(
    pipeline: Pipeline, result: RoundedBlock, formats: Mapping[str, Format], server: Server, log: Log
) -> RoundedBlock:
    """The layers that no statistics were gathered for."""
    left = {name: format for name, format in formats.items() if name not in result.rounded}
    rest = round_without_data(pipeline, result.block, result.layers, left, server, log).rounded
    if pipeline.needs & (Needs.HESSIANS | Needs.QUANTIZED_INPUTS):
        log.fall_back([name for name in rest if result.layers[name].kind != "embedding"], Fallback.UNREACHED)
    return replace(result, rounded={**result.rounded, **rest})
