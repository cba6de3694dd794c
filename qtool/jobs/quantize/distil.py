"""Distils each rounded model of a plan towards the float model, and then writes its weight files."""

from collections.abc import Callable
from statistics import median
from time import monotonic

import torch

from qtool.common.progress import tracked
from qtool.jobs.quantize.journal import Journal
from qtool.jobs.quantize.writing import write_layer
from qtool.methods.distillation.student import Student
from qtool.methods.distillation.teacher import Teacher
from qtool.methods.distillation.training import STEP_TOKENS, Distillation, DistillationState, split_windows
from qtool.methods.log import Fallback
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import micro_batches
from qtool.model.streaming.tape import NoGradient
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Quantized
from qtool.outputs.written import Written
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Execution, Plan
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.shards import ShardWriter


def distil(
    plan: Plan, journal: Journal, on_disk: Callable[[], ActivationStore], deadline: float
) -> dict[int, DistillationState]:
    """Distils the models in lockstep, so that all stop at the same step. Returns each outcome by output index."""
    assert plan.data.calibration
    skeleton = plan.runnable_skeleton()
    windows = split_windows(plan.data.calibration.ids)
    teacher, judge = (
        Teacher(skeleton, plan.model.weights, micro_batches(part, STEP_TOKENS), on_disk()) for part in windows
    )
    drafts = [Checkpoint.open(output.writer.folder) for output in journal.outputs]
    runs = {}
    for index, (manifest, _, _) in enumerate(journal.outputs):
        if not manifest.is_plain_floats:
            student = _student(manifest, drafts[index], plan.execution)
            bits = median(format.bits for format in manifest.formats.values())
            runs[index] = Distillation(student, bits, teacher, judge, on_disk(), on_disk(), plan.options.seed)
    _take_steps(journal, runs, plan.recipe.distillation_steps, deadline)
    for index, output in enumerate(journal.outputs):
        writer = journal.final_writer(output.manifest)
        if index in runs:
            _write_distilled(output.manifest, runs[index], writer)
        for name in list(writer.awaited):
            writer.write(name, drafts[index].read(name))
        writer.flush()
    return {index: run.progress for index, run in runs.items()}


def _take_steps(journal: Journal, runs: dict[int, Distillation], most: int, deadline: float) -> None:
    states = {f"distillation-{index}": run.state for index, run in runs.items()}
    journal.restore(states)
    for run in runs.values():
        if "progress" not in run.state:
            run.begin()
    taken = max(run.progress.steps for run in runs.values())
    for step in tracked("Distilling", range(most), start=taken):
        is_late = step > 0 and monotonic() >= deadline  # a recipe of no steps would hold no text aside
        if is_late or all(run.progress.is_over for run in runs.values()):
            break
        for index, run in runs.items():
            try:
                run.step()
            except NoGradient as error:
                manifest, _, log = journal.outputs[index]
                log.fall_back(manifest.formats, Fallback.NO_DISTILLATION, str(error))
                run.end()
        journal.record(journal.progress.blocks, states)
    for run in runs.values():
        run.end()
    journal.record(journal.progress.blocks, states)


def _student(manifest: Manifest, draft: Checkpoint, execution: Execution) -> Student:
    outline = manifest.model.outline
    assert isinstance(outline, Skeleton)
    packed = {name: (outline.layers[layer], manifest.formats[layer]) for name, layer in manifest.packed_layers.items()}
    written = Written(draft, manifest.layout, outline, packed).with_serving()

    def rounded(key: str) -> Quantized | None:
        return written.quantized(outline.stored[key]).to(execution.device) if outline.stored[key] in packed else None

    def floats(key: str) -> torch.Tensor:
        return draft.read(outline.stored[key]) if outline.stored[key] in draft.specs else manifest.model.weights(key)

    runnable = written.outline.runnable(execution.device, execution.calibration_dtype)
    return Student(runnable, rounded, floats, manifest.scope.frozen)


def _write_distilled(manifest: Manifest, run: Distillation, writer: ShardWriter) -> None:
    for keys, gains in run.best_gains():
        for key in keys:
            name = manifest.model.outline.stored[key]
            if f"{key}:scales" in gains and (quantized := run.student.rounded(key)):
                write_layer(manifest, manifest.packed_layers[name], run.student.matrix(key, quantized, gains), writer)
            elif key in gains and name in writer.awaited:
                writer.write(name, run.student.vector(key, gains).to(manifest.specs[name].dtype))
