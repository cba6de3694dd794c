"""Applies a recipe's stages to a module that is whole in memory, as if it were a model of one block."""

from collections.abc import Mapping
from functools import partial

from qtool.methods.calibrate import CalibratedBlock, calibrate
from qtool.methods.calibration.data import Calibration
from qtool.methods.calibration.float_stream import FloatStream
from qtool.methods.log import Log
from qtool.methods.measure import sketch_block
from qtool.methods.pipeline import Pipeline
from qtool.methods.round_block import round_block
from qtool.methods.server import Server
from qtool.methods.stage import RoundedBlock
from qtool.methods.statistics.model_statistics import ModelStatistics
from qtool.model.block import Block, Call
from qtool.model.layers import Layer
from qtool.model.plain import Samples
from qtool.model.streaming.store import ActivationStore
from qtool.numeric.format import Format


def round_module(
    pipeline: Pipeline,
    block: Block,
    layers: Mapping[str, Layer],
    formats: Mapping[str, Format],
    calls: list[Call],
    seed: int,
) -> tuple[RoundedBlock, Log]:
    """Rounds the module's layers, and calibrates on `calls` if there are any."""
    samples = Samples(calls, {key: tensor.dtype for key, tensor in block.tensors.items()})
    calibrated = CalibratedBlock.without_data(block, layers)
    statistics = None
    if calls and pipeline.uses_model_statistics:
        statistics = ModelStatistics(ActivationStore())
        running = samples.prepared(block)
        sketch_block(running, layers, calls[0], partial(samples.keep_outputs, lambda _, call: running.run(call)), statistics)
    if calls and pipeline.runs_blocks:
        floats = FloatStream(block, layers, Calibration(calls[0], samples, ActivationStore(), seed))
        calibrated = calibrate(pipeline, floats, formats, Server())
    formats = Server().with_shared_scales(formats, calibrated.start.block)
    source = calibrated.with_statistics(statistics).source(samples, formats, is_last=True)
    return round_block(pipeline.rounding, calibrated.start, formats, source, calibrated.log), calibrated.log
