"""A plan whose weights are on their way to the disk."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from qtool.common.errors import is_out_of_memory
from qtool.inputs.batches import Inputs
from qtool.jobs.quantize.block_loop import BlockLoop, CalibrationData, Work
from qtool.jobs.quantize.distil import distil
from qtool.jobs.quantize.journal import Journal
from qtool.jobs.quantize.processes import process_group_for
from qtool.jobs.quantize.reports import rounding_report
from qtool.jobs.quantize.stores import Stores
from qtool.jobs.quantize.writing import Writer, server_of, write_what_is_left
from qtool.methods.distillation.training import DistillationState, split_windows
from qtool.methods.fisher.gradients import FisherGradients, guided_length
from qtool.methods.log import Fallback
from qtool.model.streaming.gradients import NoGradient
from qtool.model.streaming.halving import halved
from qtool.model.streaming.stream import MICRO_BATCH_TOKENS
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.sampling import evenly
from qtool.planning.plan import Plan
from qtool.schema.report import Report
from qtool.storage.workspace import Workspace


@dataclass
class QuantizeRun:
    plan: Plan
    journal: Journal
    workspace: Workspace
    distilled: dict[int, DistillationState] = field(default_factory=dict)
    """By the index of each model that was distilled."""

    @property
    def has_blocks_left(self) -> bool:
        return self.journal.progress.blocks < len(self.plan.model.outline.blocks)

    @contextmanager
    def block_loop(self) -> Iterator[BlockLoop]:
        """For the blocks that are left, with the guide measured and any further processes started."""
        plan = self.plan
        progress = self.journal.progress
        outputs = self.journal.outputs
        skeleton = plan.model.outline
        execution = plan.execution
        data = None
        assert isinstance(skeleton, Skeleton), "bare weights have no blocks"
        if inputs := plan.data.calibration:
            inputs = inputs.with_ids(split_windows(inputs.ids)[0]) if plan.distils else inputs
            skeleton = skeleton.runnable(execution.device, execution.calibration_dtype)
            fisher = self._guide(skeleton, inputs) if plan.running_recipe.is_guided else None
            halvings = progress.halvings, progress.recorded_halvings
            data = CalibrationData(inputs.probe, inputs.batches, fisher, plan.options.seed, *halvings)
            # The smallest model of a set has the most at stake, so the searches that they share are made for it.
            rounded = (output for output in outputs if not output.manifest.is_plain_floats)
            outputs = sorted(rounded, key=lambda output: output.manifest.packed_bytes)
        formats = [output.manifest.formats for output in outputs]
        work = Work(plan.pipeline, server_of(plan.manifest), formats, progress.blocks, data)
        with process_group_for(plan.model.source, plan.options, self._stores, work) as process_group:
            yield BlockLoop(
                skeleton, plan.model.checkpoint, work, Writer(process_group, self.journal, outputs), self._stores
            )

    @contextmanager
    def retry_on_oom(self) -> Iterator[None]:
        """From the last finished block, with half as many tokens at a time and no activations kept on the device."""
        try:
            yield
        except Exception as error:
            inputs = self.plan.data.calibration
            execution = self.plan.execution
            halvings = self.journal.progress.halvings
            if not (is_out_of_memory(error) and inputs):
                raise
            can_halve = len(halved(inputs.batches, halvings + 1)) > len(halved(inputs.batches, halvings))
            if not (can_halve or execution.memory.stays_on_device):
                raise
            off_the_device = replace(execution.memory, stays_on_device=False)
            self.plan = replace(self.plan, execution=replace(execution, memory=off_the_device))
            self.journal.go_back_to_the_last_record()
            self.journal.progress.halvings = halvings + 1
            self.journal.note(
                f"{execution.device} ran out of memory, so the run went on after {self.journal.progress.blocks} "
                f"blocks with at most {self._micro_batch_tokens} tokens at a time."
            )

    def write_other_tensors(self) -> None:
        """Those outside the blocks, and all of a model that is only converted to 16 bits."""
        if any(output.writer.awaited for output in self.journal.outputs):  # or else the record may hold a distillation
            for manifest, writer, _ in self.journal.outputs:
                write_what_is_left(manifest, self.plan.pipeline, self.plan.execution.device, writer)
            self.journal.record(self.journal.progress.blocks, {})

    def distil(self, started: float) -> None:
        plan = self.plan
        if not plan.distils:
            return
        deadline = started + (plan.options.time_limit or math.inf)
        self.distilled = distil(plan, self.journal, self._stores.on_disk, deadline)
        if plan.options.time_limit:  # a recipe that gives these weights with no time limit
            steps = max(progress.steps for progress in self.distilled.values())
            self.plan = replace(plan, recipe=plan.recipe.model_copy(update={"distillation_steps": steps}))

    def outcome(self) -> tuple[Plan, list[Report]]:
        """The plan as it ran, and a report for each of its models."""
        return self.plan, [
            rounding_report(self.plan, self.journal, output, self.distilled.get(index), self._micro_batch_tokens)
            for index, output in enumerate(self.journal.outputs)
        ]

    @property
    def _stores(self) -> Stores:
        return Stores(self.plan.execution, self.workspace.scratch)

    @property
    def _micro_batch_tokens(self) -> int:
        inputs = self.plan.data.calibration
        halvings = self.journal.progress.halvings
        if not (inputs and halvings):
            return MICRO_BATCH_TOKENS
        return max(replace(inputs, batches=halved(inputs.batches, halvings)).positions)

    def _guide(self, skeleton: Skeleton, inputs: Inputs) -> FisherGradients | None:
        plan = self.plan
        progress = self.journal.progress
        wanted = self.plan.recipe.guide_windows
        windows = torch.stack(evenly(inputs.ids.unbind(), wanted))[:, : guided_length(wanted, *inputs.ids.shape)]
        stores = self._stores.on_disk(), self._stores.on_disk()
        try:
            fisher = FisherGradients.measured(
                skeleton,
                plan.model.weights,
                windows,
                stores,
                plan.options.seed,
                progress.blocks,
                self._micro_batch_tokens,
            )
        except NoGradient:
            if not progress.blocks:  # or else the logs have it already
                for manifest, _, log in self.journal.outputs:
                    log.fall_back(manifest.formats, Fallback.NO_GUIDE)
            return None
        if windows.shape == inputs.ids.shape and all(len(batch) == 1 for batch in inputs.batches):
            sizes = [len(batch["input_ids"]) for batch in inputs.batches]
            return replace(fisher, batch_sizes=sizes, halvings=progress.halvings)
        return fisher
