"""Takes the calibration data through the blocks, and rounds each. Every process of a job runs this, on its share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from qtool.common.progress import tracked
from qtool.common.team import Team
from qtool.methods.calibration import Calibration
from qtool.methods.guide import Guide
from qtool.methods.head import round_head
from qtool.methods.log import Log
from qtool.methods.pipeline import Pipeline, Target
from qtool.methods.stage import BlockState, Server
from qtool.methods.tables import Tables, with_tables
from qtool.model.halving import halved
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Batch, Stream
from qtool.numeric.format import Format, Quantized


@dataclass(frozen=True)
class Work:
    """What the first process tells the others."""

    pipeline: Pipeline
    server: Server
    formats: Sequence[Mapping[str, Format]]
    """Of each model to round."""
    probe: Batch
    batches: Sequence[Batch]
    guide: Guide | None
    seed: int
    finished_blocks: int
    halvings: int = 0
    """How often each micro-batch is to be halved, since the device has run out of memory."""
    recorded_halvings: int = 0
    """How often they had been when the finished blocks' outputs were saved."""


class Keeper(Protocol):
    """Where the results go. `model` is an index into `Work.formats`."""

    def log(self, model: int) -> Log: ...

    def write_layer(self, model: int, name: str, quantized: Quantized) -> None: ...

    def write_block(self, model: int, state: BlockState) -> None: ...

    def record(self, blocks: int, streams: Mapping[str, Stream]) -> None: ...

    def restore(self, streams: Mapping[str, Stream]) -> None: ...


@dataclass(frozen=True)
class BlockLoop:
    skeleton: Skeleton
    weights: Weights
    work: Work
    team: Team
    keeper: Keeper
    new_store: Callable[[], ActivationStore]

    def run(self, expect: Callable[[int], None] = lambda index: None) -> None:
        """`expect` is told the index of the block that will be read next."""
        skeleton, work, keeper, done = self.skeleton, self.work, self.keeper, self.work.finished_blocks
        probes = Stream.start(skeleton, self.weights, [work.probe], ActivationStore())
        floats, quantized = self._stream(self.weights), self._quantized_streams()
        streams = {"probe": probes, "float": floats}
        streams |= {f"quantized-{model}": stream for model, stream in enumerate(quantized) if stream}
        if done:
            keeper.restore(streams)
        if done and work.halvings > work.recorded_halvings:
            as_recorded = halved(self.team.share(work.batches), work.recorded_halvings)
            for restored in filter(None, (floats, *quantized)):
                restored.halve(as_recorded, work.halvings - work.recorded_halvings)
        shared = self.new_store(), work.seed, work.guide, self.team
        for count, name in enumerate(tracked("Quantizing", skeleton.blocks, start=done), done + 1):
            block, probe = skeleton.load_block(name, self.weights, skeleton.model.device), probes.call(0)
            expect(count)
            probes.advance(block)
            targets = [
                Target(work.formats[model], Calibration(probe, floats, stream, *shared), keeper.log(model))
                for model, stream in enumerate(quantized)
            ]
            for model, state in enumerate(work.pipeline.run(block, skeleton.layers, targets, work.server)):
                keeper.write_block(model, state)
            del block, state  # before the next block loads
            if count == len(skeleton.blocks):
                for model, stream in enumerate(quantized):
                    self._round_head(model, stream)
                keeper.record(count, {})
            elif all(stream.can_be_saved for stream in streams.values()):
                keeper.record(count, streams)

    def _stream(self, weights: Weights) -> Stream:
        batches = halved(self.team.share(self.work.batches), self.work.halvings)
        return Stream.start(self.skeleton, weights, batches, self.new_store())

    def _quantized_streams(self) -> list[Stream | None]:
        """Each starts from its rounded embeddings, which are written here. A resumed run rounds them again, alike."""
        work, streams = self.work, list[Stream | None]()
        if not work.pipeline.compensates:
            return [None] * len(work.formats)
        all_tables = Tables(self.skeleton, self.weights, halved(work.batches, work.halvings), self.new_store)
        for model, formats in enumerate(work.formats):
            log = Log() if work.finished_blocks else self.keeper.log(model)
            tables = self.team.from_first(None if self.team.rank else all_tables.rounded(formats, log))
            for name in tables:
                self.keeper.write_layer(model, name, tables[name])
            streams.append(self._stream(with_tables(self.skeleton, self.weights, tables)))
            tables.clear()
        return streams

    def _round_head(self, model: int, stream: Stream | None) -> None:
        skeleton, formats = self.skeleton, self.work.formats[model]
        layer = skeleton.layers.get(skeleton.output_table or "")
        if stream and layer and layer.name in formats and layer.kind == "head":
            weight = self.weights(layer.weight_key).to(skeleton.model.device)
            format = formats[layer.name].for_peak(float(weight.abs().max()))
            rounded = round_head(layer, weight, format, stream, self.keeper.log(model), self.team)
            self.keeper.write_layer(model, layer.name, rounded)
