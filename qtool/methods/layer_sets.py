"""A block's layers in the order of the data flow, in sets that read one input, each with its statistics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from qtool.methods.cholesky import Factor
from qtool.methods.log import Log
from qtool.methods.stack import Stack
from qtool.methods.stage import RoundedBlock
from qtool.methods.statistics.accumulator import LayerStatistics
from qtool.methods.statistics.experts import RoutedTokens
from qtool.methods.statistics.float_stream import FloatStream
from qtool.methods.statistics.two_streams import TwoStreams
from qtool.model.block import Block
from qtool.model.experts import mixes_plainly
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.structure.sizes import experts_at_once
from qtool.numeric.format import Format, Quantized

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
    running: Block = field(init=False)
    """The block as the data goes through it. In a quantized stream, it has the layers that are rounded so far."""

    def add(self, own: Mapping[str, Quantized], own_log: Log) -> None:
        for rounded, log in self.floats.calibration.process_group.all_gather((own, own_log)):
            self.rounded |= rounded
            self.log.extend(log)
            self.take_in(rounded)

    def take_in(self, rounded: Mapping[str, Quantized]) -> None:
        if self.streams:
            self.running = replace(self.start, block=self.running, rounded=rounded).decoded(rounded)

    def __iter__(self) -> Iterator[LayerSet]:
        if self.streams:
            return self._through_the_rounded_layers(self.streams)
        return self._in_the_float_model()

    def _in_the_float_model(self) -> Iterator[LayerSet]:
        for input_group in self._wanted(self.floats.graph.input_groups):
            if (statistics := self.floats.statistics(input_group[0])) is not None:
                yield self._stacks(self.floats.calibration.process_group.shard([input_group])), [statistics]
        flow = self.floats.calibration.float_stream
        for module, sets in self._wanted_experts():
            self.running = flow.prepared(self.floats.block)
            routed = self._routed_tokens(module)
            experts = self.running.submodules()[module]
            for batch in flow.batches:
                with suppress(NotReached):
                    reached = run_until(self.running, flow.call(batch), experts)
                    routed.add(batch, reached, lambda rows: None)
            yield from self._stacks_of_experts(routed, sets)

    def _through_the_rounded_layers(self, streams: TwoStreams) -> Iterator[LayerSet]:
        layers = self.start.layers
        block = self.start.block
        for name in block.submodules():  # so that the layers after a table make up for its error
            if name in self.formats and layers[name].kind == "embedding":
                table = Stack.of(block, [layers[name]], self.formats)
                self.rounded[name] = self.formats[name].quantize(table.matrix(0))
        self.running = streams.quantized.prepared(block)
        self.take_in(self.rounded)
        for input_group in self._wanted(self.floats.graph.input_groups):
            weights = {
                layer.name: layer.oriented(block.tensors[layer.weight_key]) for layer in self._to_round(input_group)
            }
            statistics = replace(
                streams.statistics(self.running, weights, input_group), output_factors=self.output_factors
            )
            if statistics.tokens:
                yield self._stacks(streams.process_group.shard([input_group])), [statistics]
            del statistics  # before the next are gathered
        for module, sets in self._wanted_experts():
            yield from self._experts(streams, module, sets)

    def _experts(self, streams: TwoStreams, module: str, sets: Sequence[tuple[Layer, ...]]) -> Iterator[LayerSet]:
        """Their first layers, and then their last, which make up for the error in the block's output."""
        streams.forget_from(module)
        routed = self._routed_tokens(module)
        weigh = streams.token_weights([module])
        for batch, call, reached in streams.calls_of(module, self.running):
            routed.add(batch, reached, partial(weigh, batch, call))
        yield from self._stacks_of_experts(
            routed, [input_group for input_group in sets if not input_group[0].ends_an_expert]
        )
        last_layers = [input_group for input_group in sets if input_group[0].ends_an_expert]
        if (
            last_layers
            and module in self.floats.graph.residual_projections
            and mixes_plainly(self.running.submodules()[module])
        ):
            routed.add_errors(streams.errors_after(self.running, module))
        yield from self._stacks_of_experts(routed, last_layers)

    def _stacks_of_experts(self, routed: RoutedTokens, sets: Sequence[tuple[Layer, ...]]) -> Iterator[LayerSet]:
        process_group = self.floats.calibration.process_group
        if sets:
            self.log.expert_tokens.append(min(routed.count(input_group[0]) for input_group in sets))
        for _, members in groupby(sorted(sets if routed.is_reached else (), key=self._kinds), key=self._kinds):
            alike = list(members)
            count = max(process_group.size, experts_at_once(alike[0]))
            for taken in (alike[start : start + count] for start in range(0, len(alike), count)):
                for input_group in taken:
                    names = [layer.name for layer in self._to_round(input_group)]
                    self.log.note(names, f"{routed.count(input_group[0])} calibration tokens reached this expert")
                statistics = process_group.shard(
                    routed.statistics(self.running, [input_group[0] for input_group in taken])
                )
                statistics = [replace(each, output_factors=self.output_factors) for each in statistics]
                yield self._stacks(process_group.shard(taken)), statistics
                del statistics  # before the next are gathered

    def _routed_tokens(self, module: str) -> RoutedTokens:
        return RoutedTokens(self.start.block, self.floats.graph.experts[module][0][0], self.floats.calibration)

    def _wanted_experts(self) -> list[tuple[str, list[tuple[Layer, ...]]]]:
        return [
            (module, wanted) for module, sets in self.floats.graph.experts.items() if (wanted := self._wanted(sets))
        ]

    def _wanted(self, sets: Sequence[tuple[Layer, ...]]) -> list[tuple[Layer, ...]]:
        return [input_group for input_group in sets if self._to_round(input_group)]

    def _to_round(self, input_group: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in input_group if layer.name in self.formats]

    def _kinds(self, input_group: Sequence[Layer]) -> list[tuple[str, int, int, str]]:
        """What the matrices of a stack have in common."""
        return [
            (layer.name.rpartition(".")[2], layer.rows, layer.columns, str(self.formats[layer.name]))
            for layer in self._to_round(input_group)
        ]

    def _stacks(self, sets: Sequence[Sequence[Layer]]) -> list[Stack]:
        """The first layers of these sets are one stack, their second layers the next, and so on."""
        return [
            Stack.of(self.start.block, layers, self.formats) for layers in zip(*map(self._to_round, sets), strict=True)
        ]
