"""Calibrates one block: runs the float model's activations through it, and applies the recipe's transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.methods.calibration.float_stream import FloatStream
from qtool.methods.calibration.two_streams import FloatRecord, TwoStreams
from qtool.methods.fisher.output_hessians import output_factors
from qtool.methods.log import Log
from qtool.methods.pipeline import Pipeline
from qtool.methods.scaling.static_scales import static_scales
from qtool.methods.server import Server
from qtool.methods.stage import BlockStatistics, Needs, RoundedBlock
from qtool.methods.statistics.model_statistics import ModelStatistics, StoredStatistics
from qtool.methods.statistics.source import Flow, StatisticsSource
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.serving import dynamic_roundings
from qtool.numeric.format import Format


@dataclass(frozen=True)
class CalibratedBlock:
    """A float block that is ready to be rounded, for any number of models."""

    start: RoundedBlock
    log: Log
    floats: StatisticsSource
    record: FloatRecord | None = None

    @classmethod
    def without_data(cls, block: Block, layers: Mapping[str, Layer]) -> "CalibratedBlock":
        return cls(RoundedBlock(block, layers, {}, {}), Log(), StatisticsSource())

    def with_statistics(self, statistics: ModelStatistics | None) -> "CalibratedBlock":
        """Returns the block set to be rounded from the whole float model's statistics, if there are any."""
        if statistics is None:
            return self
        return replace(self, floats=StoredStatistics(statistics, self.start.block, self.start.layers))

    def source(self, stream: Flow | None, formats: Mapping[str, Format], *, is_last: bool) -> StatisticsSource:
        """Returns one model's statistics: of its quantized `stream` if it has one, and otherwise of the float model."""
        if self.record and stream:
            return TwoStreams(self.start, formats, self.record, stream, is_last)
        return self.floats


@torch.no_grad()
def calibrate(
    pipeline: Pipeline, floats: FloatStream, formats: Mapping[str, Format], server: Server
) -> CalibratedBlock:
    """Transforms the block for these formats, and leaves its outputs in the float stream."""
    block = floats.block
    data = floats.calibration
    formats = server.with_shared_scales(formats, block)
    log = Log()
    if Needs.HESSIANS in pipeline.needs and pipeline.compensates:
        floats.measure_importance(formats)
    elif Needs.HESSIANS in pipeline.needs:
        floats.measure_hessians(formats, on_every_batch=pipeline.needs == Needs.HESSIANS)

    output_divisors: dict[str, Tensor] = {}
    for transform in pipeline.transforms:
        samples = floats.input_samples(block) if Needs.INPUT_SAMPLES in transform.needs else {}
        statistics = BlockStatistics(
            floats.graph, data.probe, data.seed, floats.importance, floats.hessians, samples, server.frozen
        )
        if transformed := transform.apply(block, formats, statistics, log):
            block = transformed.block
            for name, divisors in transformed.input_divisors.items():
                floats.divide_inputs(name, divisors)
            for name, divisors in transformed.output_divisors.items():
                output_divisors[name] = output_divisors.get(name, 1) * divisors

    serving = dynamic_roundings({name: formats[name] for name in block.submodules() if name in formats})
    if pipeline.has_static_scales:
        serving = {**serving, **static_scales(block, floats.graph, formats, data, server, log)}
    factors = {}
    if pipeline.uses_yaqa and data.fisher:
        factors = output_factors(data.fisher, block, floats.graph, formats, output_divisors)
    # A transform may decide on its own process's data, and all processes must go on with one result.
    changed = {key: tensor for key, tensor in block.tensors.items() if tensor is not floats.block.tensors.get(key)}
    changed, serving, floats.output_factors = data.process_group.broadcast((changed, serving, factors))
    start = RoundedBlock(floats.block.with_tensors(changed), floats.layers, {}, serving, bool(changed))

    if pipeline.compensates:
        floats.block = start.block  # so that the weights as they were stored can be freed
    if pipeline.corrects_errors:
        return CalibratedBlock(start, log, floats, FloatRecord(floats, may_sketch=pipeline.rounding.takes_sketches))
    if pipeline.compensates:
        floats.measure_hessians(formats, on_every_batch=True)
    floats.keep_outputs()
    has_statistics = pipeline.compensates or Needs.HESSIANS in pipeline.needs
    return CalibratedBlock(start, log, floats if has_statistics else StatisticsSource())
