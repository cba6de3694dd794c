"""Distils each model of a plan from its draft, and then writes its weight files."""

from collections.abc import Callable
from statistics import median
from time import monotonic

import torch

from qtool.common.progress import tracked
from qtool.jobs.journal import Journal, Output
from qtool.jobs.write import write_layer
from qtool.methods.distillation import STEP_TOKENS, Distillation, Progress, split_windows
from qtool.methods.gradients import needing_gradients
from qtool.methods.log import Shortfall
from qtool.methods.student import Student
from qtool.methods.teacher import Teacher
from qtool.model.store import ActivationStore
from qtool.model.stream import micro_batches
from qtool.numeric.format import Quantized
from qtool.outputs.written import Written
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.shards import ShardWriter


def distil(journal: Journal, on_disk: Callable[[], ActivationStore], deadline: float) -> list[Progress | None]:
    """How it went for each output. The models of a set take their steps in turn, so they stop at the same one."""
    plan = journal.plan
    assert plan.data.calibration
    skeleton = plan.model.outline.skeleton.runnable(plan.execution.device, plan.execution.calibration_dtype)
    windows = split_windows(plan.data.calibration.ids)
    teacher, judge = (
        Teacher(skeleton, plan.model.weights, micro_batches(part, STEP_TOKENS), on_disk()) for part in windows
    )
    drafts = [Checkpoint.open(output.writer.folder) for output in journal.outputs]
    runs = {
        index: Distillation(
            _student(plan, output.manifest, drafts[index]),
            median(format.bits for format in output.manifest.formats.values()),
            teacher,
            judge,
            on_disk(),
            on_disk(),
            plan.options.seed,
        )
        for index, output in enumerate(journal.outputs)
        if not output.manifest.is_plain_floats
    }
    _take_steps(journal, runs, deadline)
    for index, output in enumerate(journal.outputs):
        _write(output.manifest, drafts[index], runs.get(index), journal.final_writer(output.manifest))
    return [runs[index].progress if index in runs else None for index in range(len(drafts))]


def _take_steps(journal: Journal, runs: dict[int, Distillation], deadline: float) -> None:
    states = {f"distillation-{index}": run.state for index, run in runs.items()}
    journal.restore(states)
    for run in runs.values():
        if "progress" not in run.state:
            run.begin()
    most, taken = journal.plan.recipe.distillation_steps, max(run.progress.steps for run in runs.values())
    for step in tracked("Distilling", range(most), start=taken):
        is_late = step > 0 and monotonic() >= deadline  # a recipe of no steps would hold no text aside
        if is_late or all(run.progress.is_over for run in runs.values()):
            break
        for index, run in runs.items():
            _step(run, journal.outputs[index])
        journal.record(journal.progress.blocks, states)
    for run in runs.values():
        run.end()
    journal.record(journal.progress.blocks, states)


def _step(run: Distillation, output: Output) -> None:
    with needing_gradients(output.log, output.manifest.formats, Shortfall.NO_DISTILLATION):
        return run.step()
    run.end()


def _student(plan: Plan, manifest: Manifest, draft: Checkpoint) -> Student:
    outline, device = plan.model.outline, plan.execution.device
    packed = {name: (outline.layers[layer], manifest.formats[layer]) for name, layer in manifest.packed_layers.items()}
    written = Written(draft, manifest.layout, outline, packed).with_serving()

    def rounded(key: str) -> Quantized | None:
        return written.quantized(outline.stored[key]).to(device) if outline.stored[key] in packed else None

    def floats(key: str) -> torch.Tensor:
        return draft.read(outline.stored[key]) if outline.stored[key] in draft.specs else plan.model.weights(key)

    return Student(written.outline.skeleton.runnable(device, plan.execution.calibration_dtype), rounded, floats)


def _write(manifest: Manifest, draft: Checkpoint, run: Distillation | None, writer: ShardWriter) -> None:
    for keys, gains in run.best_gains() if run else ():
        assert run
        for key in keys:
            name = manifest.model.outline.stored[key]
            if f"{key}:scales" in gains and (quantized := run.student.rounded(key)):
                write_layer(manifest, manifest.packed_layers[name], run.student.matrix(key, quantized, gains), writer)
            elif key in gains and name in writer.awaited:
                writer.write(name, run.student.vector(key, gains).to(manifest.specs[name].dtype))
    for name in list(writer.awaited):
        writer.write(name, draft.read(name))
    writer.flush()
