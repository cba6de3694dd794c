"""Runs the float model's activations through one block, and collects statistics."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from qtool.methods.calibration.data import Calibration
from qtool.methods.calibration.experts import RoutedTokens
from qtool.methods.cholesky import LEAST_DAMPING, DenseFactor, factorize
from qtool.methods.log import Log
from qtool.methods.statistics.accumulator import collect
from qtool.methods.statistics.samples import Sample, sample_inputs
from qtool.methods.statistics.source import InputGroup, StatisticsSource
from qtool.methods.statistics.statistics import Level, Statistics
from qtool.model.block import Block
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.trace import trace_graph
from qtool.numeric.format import Quantized
from qtool.numeric.sampling import evenly, spread

_SAMPLED_BATCHES = 4  # enough for a transform's search over scales
_BATCHES_FOR_IMPORTANCE = 2


class FloatStream(StatisticsSource):
    """Measures one block on the float model's activations, and supplies those statistics for rounding."""

    def __init__(self, block: Block, layers: Mapping[str, Layer], calibration: Calibration) -> None:
        self.block = block
        self.layers = layers
        self.calibration = calibration
        self.graph = trace_graph(block, layers, calibration.probe)
        self.input_groups = self.graph.all_input_groups
        self.process_group = calibration.process_group
        self.hessians: dict[str, Tensor] = {}
        self.importance: dict[str, Tensor] = {}
        self.output_factors: Mapping[str, DenseFactor] = {}
        self._collected: dict[InputGroup, Statistics] = {}
        self._routed: dict[str, RoutedTokens] = {}
        self._flow = calibration.float_stream
        self._has_outputs = False

    def measure_hessians(self, wanted: Collection[str], *, on_every_batch: bool) -> None:
        run = self.keep_outputs if on_every_batch else partial(self._run_some, _SAMPLED_BATCHES)
        self._collected = collect(self.block, self._groups_with(wanted), Level.FULL, run, self.process_group)
        for group, statistics in self._collected.items():
            assert statistics.clipped
            for total in (statistics.hessian, *statistics.clipped):
                total.div_(statistics.tokens)
            self.hessians |= {layer.name: statistics.hessian for layer in group}
        self.importance = {name: hessian.diagonal() for name, hessian in self.hessians.items()}

    def measure_importance(self, wanted: Collection[str]) -> None:
        """Estimates each column's error cost after GPTQ's compensation, from the Hessian's diagonal blocks."""
        # Massive activations are clipped: GPTQ handles them, and scales that were made for them would ruin groups.
        run = partial(self._run_some, _BATCHES_FOR_IMPORTANCE)
        found = collect(self.block, self._groups_with(wanted), Level.BLOCK_DIAGONAL, run, self.process_group)
        blocks = [each.hessian.div_(each.tokens) for each in found.values()]
        parts = factorize(torch.cat(blocks), LEAST_DAMPING).importance.split(list(map(len, blocks))) if found else ()
        for group, part in zip(found, parts, strict=True):
            self.importance |= dict.fromkeys((layer.name for layer in group), part.flatten()[: group[0].columns])

    def divide_inputs(self, layer: str, divisors: Tensor) -> None:
        """Updates the statistics after a transform has divided the input channels of this layer's group."""
        if layer in self.hessians:  # the importance is a view of it
            self.hessians[layer].div_(divisors).div_(divisors[:, None])
        else:
            self.importance[layer].div_(divisors.square())

    def input_samples(self, transformed: Block) -> dict[str, Sample]:
        batches = self._flow.batches[spread(len(self._flow.batches), _SAMPLED_BATCHES)]
        samples = {group[0].name: Sample(len(batches)) for group in self.graph.input_groups}
        sample_inputs(transformed, self._flow, batches, samples)
        return samples

    def keep_outputs(self) -> None:
        """Runs every micro-batch through the block and stores the outputs, unless that has been done."""
        if not self._has_outputs:
            running = self._flow.prepared(self.block)
            self._flow.keep_outputs(lambda batch, call: running.run(call))
            self._has_outputs = True

    def statistics(self, groups: Sequence[InputGroup], rounded: Mapping[str, Quantized], log: Log) -> list[Statistics]:
        first = groups[0][0]
        if first.expert:
            running = self._flow.prepared(self.block)
            found = self._routed_tokens(first.experts_module, running).statistics(running, groups, log)
        else:
            # Copies, since GPTQ overwrites a Hessian and the models of a set share it.
            collected = filter(None, [self._collected.get(groups[0])])
            found = [replace(each, matrix=each.hessian.clone()) for each in collected]
        return [replace(each, output_factors=self.output_factors) for each in found]

    def _routed_tokens(self, module: str, running: Block) -> RoutedTokens:
        if module not in self._routed:
            self._routed[module] = RoutedTokens(self.block, self.graph.experts[module], self.calibration)
            for batch in self._flow.batches:
                with suppress(NotReached):
                    reached = run_until(running, self._flow.call(batch), running.submodules()[module])
                    self._routed[module].add(batch, reached, lambda rows: None)
        return self._routed[module]

    def _groups_with(self, wanted: Collection[str]) -> list[InputGroup]:
        return [group for group in self.graph.input_groups if any(layer.name in wanted for layer in group)]

    def _run_some(self, count: int) -> None:
        """Runs `count` micro-batches up to the last dense layer. They are the same for any number of processes."""
        order = self.graph.order
        ran = [layer.name for group in self.graph.input_groups for layer in group if layer.name in order]
        last = self.block.submodules()[max(ran, key=order.index)] if ran else nn.Module()
        running = self._flow.prepared(self.block)
        size = self.process_group.size
        for among_all in evenly(range(self.process_group.total(len(self._flow.batches))), count):
            if among_all % size == self.process_group.rank:
                with suppress(NotReached):
                    run_until(running, self._flow.call(among_all // size), last)
