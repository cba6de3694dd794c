"""The one loop over the blocks. It alone moves the activations on, and records and reports the progress."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from qtool.common.process_group import ProcessGroup
from qtool.common.progress import tracked
from qtool.jobs.quantize.journal import restore_streams, save_streams
from qtool.jobs.quantize.stores import Stores
from qtool.methods.fisher.gradients import FisherGradients
from qtool.methods.gptq.embeddings import Embeddings, with_embeddings
from qtool.methods.gptq.head import round_head
from qtool.methods.log import Log
from qtool.methods.one_block import Target, round_block, round_without_data
from qtool.methods.pipeline import Pipeline
from qtool.methods.server import Server
from qtool.methods.stage import RoundedBlock
from qtool.methods.statistics.calibration import Calibration
from qtool.methods.statistics.float_stream import FloatStream
from qtool.model.block import Block
from qtool.model.streaming.halving import halved
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Batch, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format, Quantized
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.read_ahead import read_ahead


class CalibrationData(NamedTuple):
    probe: Batch
    batches: Sequence[Batch]
    fisher: FisherGradients | None
    seed: int
    halvings: int
    """How often each micro-batch is to be halved, since the device has run out of memory."""
    recorded_halvings: int
    """How often they had been when the finished blocks' outputs were saved."""


class Work(NamedTuple):
    """The same for every process of a job."""

    pipeline: Pipeline
    server: Server
    formats: Sequence[Mapping[str, Format]]
    """Of each model to round."""
    finished_blocks: int
    data: CalibrationData | None


@dataclass(frozen=True)
class BlockSink:
    """Where the results go. This one, of a further process, keeps only its activations.

    `model` is an index into `Work.formats`.
    """

    process_group: ProcessGroup

    def log(self, model: int) -> Log:
        return Log()

    def unwritten(self, model: int, keys: list[str], device: torch.device) -> Iterator[Block]:
        """Those of these tensors that are yet to be written, as few at a time as can be rounded without data."""
        return iter(())

    def write_layer(self, model: int, name: str, quantized: Quantized) -> None:
        pass

    def write_block(self, model: int, result: RoundedBlock) -> None:
        pass

    def record(self, blocks: int, streams: Mapping[str, Stream]) -> None:
        save_streams(None, streams, self.process_group)

    def restore(self, streams: Mapping[str, Stream]) -> None:
        restore_streams(None, streams, self.process_group)


@dataclass(frozen=True)
class BlockLoop:
    skeleton: Skeleton
    """Runnable, if there is data."""
    checkpoint: Checkpoint
    work: Work
    sink: BlockSink
    stores: Stores

    def run(self) -> None:
        skeleton = self.skeleton
        sink = self.sink
        device = self.stores.execution.device
        pipeline, server, formats, finished, data = self.work
        streams = self._streams(data) if data else {}
        quantized = [streams.get(f"quantized-{model}") for model in range(len(formats))]
        scratch = self.stores.new()
        for count, name in enumerate(tracked("Quantizing", skeleton.blocks, start=finished), finished + 1):
            if count < len(skeleton.blocks):
                read_ahead(self.checkpoint, [skeleton.stored[key] for key in skeleton.keys_of(skeleton.blocks[count])])
            if data:
                block = skeleton.load_block(name, self._weights, device)
                probe = streams["probe"].call(0)
                streams["probe"].advance(block)
                calibration = Calibration(probe, streams["float"], scratch, data.seed, data.fisher, sink.process_group)
                floats = FloatStream(block, skeleton.layers, calibration)
                del block  # a transform's result takes its place
                targets = [Target(formats[model], sink.log(model), own) for model, own in enumerate(quantized)]
                for model, result in enumerate(round_block(pipeline, floats, targets, server)):
                    sink.write_block(model, result)
                    if stream := quantized[model]:
                        stream.move_on()
                streams["float"].move_on()
                del floats, result  # before the next block loads
            else:
                for model, own in enumerate(formats):
                    for part in sink.unwritten(model, skeleton.keys_of(name), device):
                        log = sink.log(model)
                        sink.write_block(model, round_without_data(pipeline, part, skeleton.layers, own, server, log))
            if count == len(skeleton.blocks):
                for model, stream in enumerate(quantized):
                    self._round_head(model, stream)
                sink.record(count, {})
            elif all(stream.can_be_saved for stream in streams.values()):
                sink.record(count, streams)

    @property
    def _weights(self) -> Weights:
        return self.skeleton.weights_in(self.checkpoint)

    def _streams(self, data: CalibrationData) -> dict[str, Stream]:
        """A short probe, the float model's data, and each quantized model's, all before the first unfinished block."""
        probe = Stream.start(self.skeleton, self._weights, [data.probe], ActivationStore(self.stores.execution.device))
        streams = {"float": self._stream(data, self._weights)}
        if self.work.pipeline.compensates:
            streams |= self._quantized_streams(data)
        if self.work.finished_blocks:
            self.sink.restore({"probe": probe, **streams})
            if data.halvings > data.recorded_halvings:
                as_recorded = halved(self.sink.process_group.shard(data.batches), data.recorded_halvings)
                for stream in streams.values():
                    stream.halve(as_recorded, data.halvings - data.recorded_halvings)
        return {"probe": probe, **streams}

    def _stream(self, data: CalibrationData, weights: Weights) -> Stream:
        batches = halved(self.sink.process_group.shard(data.batches), data.halvings)
        return Stream.start(self.skeleton, weights, batches, self.stores.new())

    def _quantized_streams(self, data: CalibrationData) -> dict[str, Stream]:
        """Each starts from its rounded embeddings, which are written here. A resumed run rounds them again, alike."""
        process_group = self.sink.process_group
        streams = {}
        all_tables = Embeddings(self.skeleton, self._weights, halved(data.batches, data.halvings), self.stores.new)
        for model, formats in enumerate(self.work.formats):
            log = Log() if self.work.finished_blocks else self.sink.log(model)
            tables = process_group.broadcast(None if process_group.rank else all_tables.rounded(formats, log))
            for name in tables:
                self.sink.write_layer(model, name, tables[name])
            streams[f"quantized-{model}"] = self._stream(data, with_embeddings(self.skeleton, self._weights, tables))
            tables.clear()
        return streams

    def _round_head(self, model: int, stream: Stream | None) -> None:
        skeleton = self.skeleton
        formats = self.work.formats[model]
        layer = skeleton.layers.get(skeleton.output_table or "")
        if stream and layer and layer.name in formats and layer.kind == "head":
            weight = self._weights(layer.weight_key).to(skeleton.model.device)
            format = formats[layer.name].for_peak(float(weight.abs().max()))
            rounded = round_head(layer, weight, format, stream, self.sink.log(model), self.sink.process_group)
            self.sink.write_layer(model, layer.name, rounded)
