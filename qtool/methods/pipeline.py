"""A recipe's stages, in order, and their run on one block."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch

from qtool.methods.calibration import Calibration
from qtool.methods.catalog import REFINEMENTS, ROUNDINGS, TRANSFORMS
from qtool.methods.hessians import gather_hessians
from qtool.methods.log import Log
from qtool.methods.nearest import round_remaining
from qtool.methods.stage import BlockState, BlockTask, Needs, Server, Settings, Shared, Stage
from qtool.methods.static_scales import StaticScales
from qtool.methods.yaqa import YaqaHessians
from qtool.model.block import Block
from qtool.model.effort import Effort, Workload
from qtool.model.layers import Layer
from qtool.model.serving import dynamic_roundings
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.format import Format
from qtool.numeric.sampling import spread

_SURVEYED_BATCHES = 4
"""GPTQ gathers its own Hessians, so before it a transform's may come from this many micro-batches."""


class Target(NamedTuple):
    """One model to round a block for. Those of a set differ in their formats and in their quantized streams."""

    formats: Mapping[str, Format]
    calibration: Calibration | None
    log: Log


@dataclass(frozen=True)
class Pipeline:
    stages: list[Stage]
    transforms: int
    """How many of them, from the first, change the float weights."""
    before_rounding: int
    """How many of them a set of models shares."""

    @classmethod
    def of(cls, recipe: Settings) -> "Pipeline":
        kinds = [TRANSFORMS[name] for name in recipe.transforms]
        if recipe.has_static_scales:
            kinds.append(StaticScales)
        if recipe.uses_yaqa:
            kinds.append(YaqaHessians)
        before_rounding = len(kinds)
        kinds.append(ROUNDINGS[recipe.rounding])
        refinements = [*recipe.refinements, "tuning"] if recipe.tuning_steps else recipe.refinements
        kinds += [REFINEMENTS[name] for name in dict.fromkeys(refinements)]
        return cls([kind(recipe) for kind in kinds], len(recipe.transforms), before_rounding)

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

    def effort(self, work: Workload, models: int, *, has_data: bool) -> Effort:
        """On one block, for a set of so many models."""
        has_hessians = has_data and Needs.HESSIANS in self.needs
        work, sizes = replace(work, compensates=self.compensates, has_hessians=has_hessians), work.sizes
        efforts = [stage.effort(work) for stage in self.stages]
        total = sum(efforts[: self.before_rounding], Effort()) + models * sum(efforts[self.before_rounding :], Effort())
        if has_hessians:
            surveyed = _SURVEYED_BATCHES * sizes.batch_tokens if self.compensates else sizes.total_tokens
            tokens = min(surveyed, sizes.total_tokens)
            total += work.forward(tokens) + work.hessians(tokens)
        return total

    @torch.no_grad()
    def run(
        self, block: Block, layers: Mapping[str, Layer], targets: Sequence[Target], server: Server | None = None
    ) -> Iterator[BlockState]:
        """For each target in turn, rounds those of the block's layers that have a format, and moves its stream on.

        The stages before the rounding run once, for the first target.
        """
        shared = Shared(waiting=len(targets))
        tasks = [
            BlockTask(block, layers, formats, self.needs, data, log, server or Server(), shared).with_shared_scales(
                block
            )
            for formats, data, log in targets
        ]
        if tasks[0].calibration is None:  # a recipe that needs no data, or a table that lies outside the blocks
            yield from map(self._without_data, tasks)
            return
        prepared = [self._prepared(task) for task in tasks]
        common = _as_the_first_process_has_it(tasks[0], self._before_rounding(tasks[0], prepared[0]))
        for task, own in zip(tasks, prepared, strict=True):
            task = task.with_shared_scales(common.block) if common.rescaled else task
            state = replace(common, rounded=own.rounded)
            for stage in self.stages[self.before_rounding :]:
                state = stage.run(task, state)
            if len(self.stages) > self.before_rounding + 1:
                state = _as_the_first_process_has_it(task, state)
            if state.streams:
                state.streams.advance(task.decoded(state.block, state.rounded).with_serving(state.serving))
            shared.waiting -= 1
            yield state
        if not shared.float_record and (Needs.HESSIANS not in self.needs or Needs.WAITING_STREAM in self.needs):
            _advance_float_stream(tasks[0])

    def _without_data(self, task: BlockTask) -> BlockState:
        state = BlockState(task.original)
        for stage in (stage for stage in self.stages if stage.needs == Needs.NOTHING):
            state = stage.run(task, state)
        return round_remaining(task, state)

    def _prepared(self, task: BlockTask) -> BlockState:
        own_formats = {name: task.formats[name] for name in task.original.submodules() if name in task.formats}
        state = BlockState(task.original, serving=dynamic_roundings(own_formats))
        for stage in self.stages:
            state = stage.prepare(task, state)
        return state

    def _before_rounding(self, task: BlockTask, state: BlockState) -> BlockState:
        if Needs.HESSIANS in self.needs:
            state = replace(state, hessians=self._hessians(task))
        for stage in self.stages[: self.transforms]:
            state = stage.run(task, state)
        if state.rescaled:
            task = task.with_shared_scales(state.block)
        for stage in self.stages[self.transforms : self.before_rounding]:
            state = stage.run(task, state)
        return state

    def _hessians(self, task: BlockTask) -> dict[str, torch.Tensor]:
        hessians: dict[str, torch.Tensor] = {}
        flow, team = task.data.float_stream, task.data.team
        with gather_hessians(task.original, task.wiring, task.formats, hessians, team):
            if self.compensates or Needs.WAITING_STREAM in self.needs:
                running = flow.prepared(task.original)
                for batch in flow.batches[spread(len(flow.batches), math.ceil(_SURVEYED_BATCHES / team.size))]:
                    running.run(flow.call(batch))
            else:
                _advance_float_stream(task)  # one pass does both jobs
        return hessians


def _as_the_first_process_has_it(task: BlockTask, state: BlockState) -> BlockState:
    """A transform or a refinement may decide on its own share of the data, and all must go on with one result."""
    changed = {key: each for key, each in state.block.tensors.items() if each is not task.original.tensors.get(key)}
    decided = changed, state.rounded, state.output_factors, state.serving, state.rescaled
    changed, rounded, factors, serving, rescaled = task.data.team.from_first(decided)
    block = state.block.with_tensors(task.original.tensors | changed)
    return replace(state, block=block, rounded=rounded, output_factors=factors, serving=serving, rescaled=rescaled)


def _advance_float_stream(task: BlockTask) -> None:
    running = task.data.float_stream.prepared(task.original)
    task.data.float_stream.advance_with(lambda batch, call: running.run(call))
