"""A block's layers in the order of the data flow, in sets that read one input, each with its statistics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

from qtool.methods.cholesky import Factor
from qtool.methods.log import Log
from qtool.methods.stack import Stack
from qtool.methods.stage import RoundedBlock
from qtool.methods.statistics.calibration import Flow
from qtool.methods.statistics.experts import RoutedTokens
from qtool.methods.statistics.float_stream import FloatStream
from qtool.methods.statistics.sums import LayerStatistics
from qtool.methods.statistics.two_streams import TwoStreams
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.numeric.format import Format, Quantized

_STACK_BYTES = 1 << 25
"""Experts go together until their weights and Hessians take this much."""

LayerSet = tuple[Sequence[Stack], Sequence[LayerStatistics]]


@dataclass
class LayerSets:
    """Iterate over it, and `add` each set's result before asking for the next, whose inputs depend on it.

    Where a job has several processes, they divide the experts among them, and the first gets the dense layers. Layers
    that read one input are never parted, since a stage may choose for them together.
    """

    start: RoundedBlock
    formats: Mapping[str, Format]
    floats: FloatStream
    streams: TwoStreams | None
    """None where the statistics are those of the float model."""
    output_factors: Mapping[str, Factor]
    log: Log
    rounded: dict[str, Quantized] = field(default_factory=dict)

    def add(self, own: Mapping[str, Quantized], own_log: Log) -> None:
        for rounded, log in self.floats.calibration.team.from_all((own, own_log)):
            self.rounded |= rounded
            self.log.extend(log)

    def __iter__(self) -> Iterator[LayerSet]:
        if self.streams:
            return self._through_the_rounded_layers(self.streams)
        return self._in_the_float_model()

    def _in_the_float_model(self) -> Iterator[LayerSet]:
        for readers in self._wanted(self.floats.wiring.readers):
            if (statistics := self.floats.statistics(readers[0])) is not None:
                yield self._stacks(self.floats.calibration.team.own_part([readers])), [statistics]
        yield from self._experts(self.floats.block, self.floats.calibration.float_stream)

    def _through_the_rounded_layers(self, streams: TwoStreams) -> Iterator[LayerSet]:
        layers, block = self.start.layers, self.start.block
        for name in block.submodules():  # so that the layers after a table make up for its error
            if name in self.formats and layers[name].kind == "embedding":
                table = Stack.of(block, [layers[name]], self.formats)
                self.rounded[name] = self.formats[name].quantize(table.matrix(0))
        running = replace(self.start, rounded=self.rounded).decoded(self.rounded)
        for readers in self._wanted(self.floats.wiring.readers):
            stacks = self._stacks([readers])
            if sums := streams.sums(running, {stack.names[0]: stack.matrix(0) for stack in stacks}, readers):
                yield self._stacks(streams.team.own_part([readers])), [LayerStatistics(*sums, self.output_factors)]
                names = [stack.names[0] for stack in stacks]
                running = replace(self.start, block=running, rounded=self.rounded).decoded(names)
            del sums  # before the next are gathered
        yield from self._experts(running, streams.quantized)
        if self.floats.wiring.experts:
            streams.forget_parts()

    def _experts(self, block: Block, flow: Flow) -> Iterator[LayerSet]:
        """The two streams route differently, so experts are not corrected for the errors of earlier layers."""
        data = self.floats.calibration
        for module, reader_sets in self.floats.wiring.experts.items():
            if not (wanted := self._wanted(reader_sets)):
                continue
            routed = RoutedTokens(block, module, flow, data.scratch)
            for _, alike in groupby(sorted(wanted, key=self._shapes), key=self._shapes):
                sets = list(alike)
                reached, count = self._reached(routed, sets), max(data.team.size, _experts_at_once(sets[0]))
                while taken := list(islice(reached, count)):
                    own = data.team.own_part(taken)
                    yield self._stacks([readers for readers, _ in own]), [statistics for _, statistics in own]
                    del taken, own

    def _reached(
        self, routed: RoutedTokens, sets: Sequence[tuple[Layer, ...]]
    ) -> Iterator[tuple[tuple[Layer, ...], LayerStatistics]]:
        for readers in sets:
            sums = routed.sums(readers[0], self.floats.calibration.team)
            tokens = sums.count_tokens()
            names = [layer.name for layer in self._to_round(readers)]
            self.log.note(names, f"{tokens} calibration tokens reached this expert")
            if tokens:
                yield readers, LayerStatistics(*sums.totals(readers[0].name))

    def _wanted(self, sets: Sequence[tuple[Layer, ...]]) -> list[tuple[Layer, ...]]:
        return [readers for readers in sets if self._to_round(readers)]

    def _to_round(self, readers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in readers if layer.name in self.formats]

    def _shapes(self, readers: Sequence[Layer]) -> list[tuple[int, int]]:
        return [(layer.rows, layer.columns) for layer in self._to_round(readers)]

    def _stacks(self, sets: Sequence[Sequence[Layer]]) -> list[Stack]:
        """The first layers of these sets are one stack, their second layers the next, and so on."""
        return [
            Stack.of(self.start.block, layers, self.formats) for layers in zip(*map(self._to_round, sets), strict=True)
        ]


def _experts_at_once(readers: Sequence[Layer]) -> int:
    two_hessians = 2 * readers[0].columns ** 2
    return _STACK_BYTES // (4 * (two_hessians + sum(layer.rows * layer.columns for layer in readers)))
