"""A recipe's stages on a module that is whole in memory, as a model of one block."""

from collections.abc import Mapping

from qtool.methods.log import Log
from qtool.methods.one_block import Target, round_block, round_without_data
from qtool.methods.pipeline import Pipeline
from qtool.methods.server import Server
from qtool.methods.stage import RoundedBlock
from qtool.methods.statistics.calibration import Calibration
from qtool.methods.statistics.float_stream import FloatStream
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
    """`calls` are the calibration inputs, if there are any."""
    log = Log()
    if not calls:
        return round_without_data(pipeline, block, layers, formats, Server(), log), log
    samples = Samples(calls, {key: tensor.dtype for key, tensor in block.tensors.items()})
    floats = FloatStream(block, layers, Calibration(calls[0], samples, ActivationStore(), seed))
    (result,) = round_block(pipeline, floats, [Target(formats, log, samples)], Server())
    return result, log
