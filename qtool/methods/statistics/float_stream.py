"""The passes of the float model's data through one block."""

import math
from collections.abc import Collection, Mapping

from torch import Tensor

from qtool.methods.statistics.calibration import Calibration
from qtool.methods.statistics.hessians import gather_hessians
from qtool.methods.statistics.samples import Sample, sample_inputs
from qtool.methods.statistics.sums import LayerStatistics, Sums
from qtool.methods.statistics.two_streams import FloatRecord
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.trace import trace_wiring
from qtool.numeric.sampling import spread

_SAMPLED_BATCHES = 4
"""Enough for a transform's search."""


class FloatStream:
    """Whichever pass first takes every micro-batch through the block also gives the block's outputs."""

    def __init__(self, block: Block, layers: Mapping[str, Layer], calibration: Calibration) -> None:
        self.block, self.layers, self.calibration = block, layers, calibration
        self.wiring = trace_wiring(block, layers, calibration.probe)
        self.hessians: dict[str, Tensor] = {}
        self._flow, self._has_outputs = calibration.float_stream, False

    def measure_hessians(self, wanted: Collection[str], *, on_every_batch: bool) -> None:
        flow, team = self._flow, self.calibration.team
        with gather_hessians(self.block, self.wiring, wanted, self.hessians, team):
            if on_every_batch:
                self._keep_outputs()
                return
            running = flow.prepared(self.block)
            for batch in flow.batches[spread(len(flow.batches), math.ceil(_SAMPLED_BATCHES / team.size))]:
                running.run(flow.call(batch))

    def statistics(self, layer: Layer) -> LayerStatistics | None:
        hessian = self.hessians.get(layer.name)
        return None if hessian is None else LayerStatistics(Sums(hessian, {}))

    def input_samples(self, transformed: Block) -> dict[str, Sample]:
        batches = self._flow.batches[spread(len(self._flow.batches), _SAMPLED_BATCHES)]
        samples = {readers[0].name: Sample(len(batches)) for readers in self.wiring.readers}
        sample_inputs(transformed, self._flow, batches, samples)
        return samples

    def record(self, transformed: Block) -> FloatRecord:
        self._has_outputs = True
        return FloatRecord(transformed, self.wiring, self.calibration)

    def finish(self) -> None:
        self.calibration.scratch.drop_all()
        if not self._has_outputs:
            self._keep_outputs()

    def _keep_outputs(self) -> None:
        running = self._flow.prepared(self.block)
        self._flow.keep_outputs(lambda batch, call: running.run(call))
        self._has_outputs = True
