"""The passes of the float model's data through one block."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from qtool.methods.cholesky import LEAST_DAMPING, factorize
from qtool.methods.statistics.accumulator import LayerStatistics
from qtool.methods.statistics.calibration import Calibration
from qtool.methods.statistics.hessians import CappedBlocks, gather_hessians
from qtool.methods.statistics.samples import Sample, sample_inputs
from qtool.methods.statistics.two_streams import FloatRecord
from qtool.model.block import Block
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.trace import trace_graph
from qtool.numeric.sampling import evenly, spread

_SAMPLED_BATCHES = 4
_BATCHES_FOR_IMPORTANCE = 2
"""Enough for a transform's search."""


class FloatStream:
    """Whichever pass first takes every micro-batch through the block also gives the block's outputs."""

    def __init__(self, block: Block, layers: Mapping[str, Layer], calibration: Calibration) -> None:
        self.block = block
        self.layers = layers
        self.calibration = calibration
        self.graph = trace_graph(block, layers, calibration.probe)
        self.hessians: dict[str, Tensor] = {}
        self.importance: dict[str, Tensor] = {}
        self._tokens: dict[str, int] = {}
        self._flow = calibration.float_stream
        self._has_outputs = False

    def measure_hessians(self, wanted: Collection[str], *, on_every_batch: bool) -> None:
        with gather_hessians(
            self.block, self.graph, wanted, self.hessians, self.calibration.process_group
        ) as self._tokens:
            if on_every_batch:
                self._keep_outputs()
            else:
                self._run_some(_SAMPLED_BATCHES)
        self.importance = {name: hessian.diagonal() for name, hessian in self.hessians.items()}

    def measure_importance(self, wanted: Collection[str]) -> None:
        """For a rounding that compensates, what an error in each column costs once others have made up for it.

        Its neighbours stand for all the others. That serves a search for scales as well as the whole Hessian does.
        Huge tokens are capped. The rounding looks after them, and scales made for them would ruin whole groups.
        """
        found: dict[str, Tensor] = {}
        with gather_hessians(self.block, self.graph, wanted, found, self.calibration.process_group, CappedBlocks):
            self._run_some(_BATCHES_FOR_IMPORTANCE)
        sets = [input_group for input_group in self.graph.input_groups if input_group[0].name in found]
        blocks = [found[input_group[0].name] for input_group in sets]
        parts = factorize(torch.cat(blocks), LEAST_DAMPING).importance.split(list(map(len, blocks))) if sets else ()
        for input_group, part in zip(sets, parts, strict=True):
            self.importance |= dict.fromkeys(
                (layer.name for layer in input_group), part.flatten()[: input_group[0].columns]
            )

    def divide_inputs(self, layer: str, divisors: Tensor) -> None:
        """After a transform. It holds for all the layers that read this one's input."""
        if layer in self.hessians:  # the importance is a view of it
            self.hessians[layer].div_(divisors).div_(divisors[:, None])
        else:
            self.importance[layer].div_(divisors.square())

    def _run_some(self, count: int) -> None:
        """The same micro-batches, however many processes share them. Each stops at the last of the dense layers."""
        ran = [
            layer.name
            for input_group in self.graph.input_groups
            for layer in input_group
            if layer.name in self.graph.order
        ]
        last = self.block.submodules()[max(ran, key=self.graph.order.index)] if ran else nn.Module()
        flow = self._flow
        process_group = self.calibration.process_group
        running = self._flow.prepared(self.block)
        for among_all in evenly(range(process_group.total(len(flow.batches))), count):
            if among_all % process_group.size == process_group.rank:
                with suppress(NotReached):
                    run_until(running, flow.call(among_all // process_group.size), last)

    def statistics(self, layer: Layer) -> LayerStatistics | None:
        hessian = self.hessians.get(layer.name)
        return None if hessian is None else LayerStatistics(hessian, self._tokens[layer.name])

    def input_samples(self, transformed: Block) -> dict[str, Sample]:
        batches = self._flow.batches[spread(len(self._flow.batches), _SAMPLED_BATCHES)]
        samples = {input_group[0].name: Sample(len(batches)) for input_group in self.graph.input_groups}
        sample_inputs(transformed, self._flow, batches, samples)
        return samples

    def record(self, transformed: Block) -> FloatRecord:
        self.block = transformed
        self._has_outputs = True  # so that the weights as they were stored can go
        return FloatRecord(transformed, self.graph, self.calibration)

    def finish(self) -> None:
        self.calibration.scratch.drop_all()
        if not self._has_outputs:
            self._keep_outputs()

    def _keep_outputs(self) -> None:
        running = self._flow.prepared(self.block)
        self._flow.keep_outputs(lambda batch, call: running.run(call))
        self._has_outputs = True
