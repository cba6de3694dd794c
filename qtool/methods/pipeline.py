"""A recipe's stages, in order, and their run on one block."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch

from qtool.methods.calibration import Calibration
from qtool.methods.catalog import REFINEMENTS, ROUNDINGS, TRANSFORMS
from qtool.methods.hessians import gather_hessians
from qtool.methods.log import Log
from qtool.methods.nearest import round_remaining
from qtool.methods.stage import BlockState, BlockTask, Needs, Server, Settings, Stage
from qtool.methods.static_scales import StaticScales
from qtool.methods.yaqa import YaqaHessians
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.serving import dynamic_roundings
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.format import Format
from qtool.numeric.sampling import spread

_SURVEYED_BATCHES = 4
"""GPTQ gathers its own Hessians, so before it a transform's may come from this many micro-batches."""


@dataclass(frozen=True)
class Pipeline:
    stages: list[Stage]
    transforms: int
    """How many of them, from the first, change the float weights."""

    @classmethod
    def of(cls, recipe: Settings) -> "Pipeline":
        kinds = [TRANSFORMS[name] for name in recipe.transforms]
        if recipe.has_static_scales:
            kinds.append(StaticScales)
        if recipe.two_sided:
            kinds.append(YaqaHessians)
        kinds.append(ROUNDINGS[recipe.rounding])
        refinements = [*recipe.refinements, "tuning"] if recipe.tuning_steps else recipe.refinements
        kinds += [REFINEMENTS[name] for name in dict.fromkeys(refinements)]
        return cls([kind(recipe) for kind in kinds], len(recipe.transforms))

    @property
    def needs(self) -> Needs:
        return reduce(operator.or_, (stage.needs for stage in self.stages))

    @property
    def needs_data(self) -> bool:
        return self.needs != Needs.NOTHING

    @property
    def compensates(self) -> bool:
        return Needs.QUANTIZED_STREAM in self.needs

    def memory(self, sizes: Sizes) -> Memory:
        by_stage = [stage.memory(sizes) for stage in self.stages]
        return Memory(max(each.working for each in by_stage), max(each.stored for each in by_stage))

    @torch.no_grad()
    def run(
        self,
        block: Block,
        layers: Mapping[str, Layer],
        formats: Mapping[str, Format],
        calibration: Calibration | None,
        log: Log,
        server: Server | None = None,
    ) -> BlockState:
        """Rounds those of the block's layers that have a format, and moves the streams on to the next block."""
        task = BlockTask(block, layers, formats, self.needs, calibration, log, server or Server()).with_shared_scales(
            block
        )
        state = BlockState(block)
        if calibration is None:  # a recipe that needs no data, or a table that lies outside the blocks
            for stage in (stage for stage in self.stages if stage.needs == Needs.NOTHING):
                state = stage.run(task, state)
            return round_remaining(task, state)
        state = replace(
            state, serving=dynamic_roundings({name: formats[name] for name in block.submodules() if name in formats})
        )
        for stage in self.stages:
            state = stage.prepare(task, state)
        if Needs.HESSIANS in self.needs:
            state = replace(state, hessians=self._hessians(task))
        for stage in self.stages[: self.transforms]:
            state = stage.run(task, state)
        if state.rescaled:
            task = task.with_shared_scales(state.block)
        for stage in self.stages[self.transforms :]:
            state = stage.run(task, state)
        if state.streams:
            state.streams.advance(task.decoded(state.block, state.rounded).with_serving(state.serving))
        elif Needs.HESSIANS not in self.needs or Needs.WAITING_STREAM in self.needs:
            _advance_float_stream(task)
        return state

    def _hessians(self, task: BlockTask) -> dict[str, torch.Tensor]:
        hessians: dict[str, torch.Tensor] = {}
        flow = task.data.float_stream
        with gather_hessians(task.original, task.wiring, task.formats, hessians):
            if self.compensates or Needs.WAITING_STREAM in self.needs:
                running = flow.prepared(task.original)
                for batch in flow.batches[spread(len(flow.batches), _SURVEYED_BATCHES)]:
                    running.run(flow.call(batch))
            else:
                _advance_float_stream(task)  # one pass does both jobs
        return hessians


def _advance_float_stream(task: BlockTask) -> None:
    running = task.data.float_stream.prepared(task.original)
    task.data.float_stream.advance_with(lambda batch, call: running.run(call))
