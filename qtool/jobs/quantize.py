"""Quantize a checkpoint: plan, write, evaluate, publish."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from qtool.common.devices import repeatable, using_threads
from qtool.common.errors import InputError, MachineError, abridged, is_out_of_memory, machine_faults
from qtool.common.validation import validated
from qtool.jobs.companions import output_files
from qtool.jobs.distil import distil
from qtool.jobs.finish import finish
from qtool.jobs.integrity import damage, renamed_files, strays
from qtool.jobs.journal import Journal, Output
from qtool.jobs.private_record import private_record
from qtool.jobs.stores import Stores
from qtool.jobs.users_files import added_files, check_names_are_free, edited_files
from qtool.jobs.write import write_weights
from qtool.methods.distillation import Progress
from qtool.methods.log import Shortfall
from qtool.numeric.products import cpu_path
from qtool.pages.report_page import PAGE_FILE
from qtool.planning.budget import Budget
from qtool.planning.destination import earlier_result
from qtool.planning.duration import expected_seconds
from qtool.planning.fingerprints import has_these_weights, is_finished_alike, weights_fingerprint
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan, plan_job
from qtool.planning.settle import settled, with_own_text, with_ties_compared
from qtool.planning.shortages import shortage
from qtool.planning.summary import joined_report, plan_report, usage_keys
from qtool.schema.options import DEFAULT_METHOD, QuantizeOptions
from qtool.schema.recipe import Recipe
from qtool.schema.report import Report, Run
from qtool.storage.checkpoint import dtype_name
from qtool.storage.workspace import Workspace
from qtool.version import VERSION


def quantize(source: str | Path, method: str = DEFAULT_METHOD, output: str | Path = "out", **flags: Any) -> Report:
    """Quantize the model at `source` into `output`. Flags are the command line's, with underscores.

    With `device="meta"`, only plans. A result that fails the quality gate is kept, and its report has `ok` false.
    """
    options = validated(QuantizeOptions, {"method": method, "output": output, **flags}, "Bad option")
    return run_job(source, options)[0]


@machine_faults()
def run_job(
    source: str | Path, options: QuantizeOptions, *, plan_only: bool = False, mends: bool = False, wait: float = 0
) -> tuple[Report, bool]:
    """The report, and whether the output held the result already.

    A job that `mends` replaces its own result where the weights are damaged. It may `wait` some seconds for the lock.
    """
    started = time.monotonic()
    options.check_every_flag_acts()
    earlier = earlier_result(source, options)
    plan = plan_job(source, options)
    foreseen = Budget(plan).provisional() if options.has_budget else plan
    if plan_only or plan.execution.device.type == "meta":
        return _forecast(plan, foreseen, earlier, time.monotonic() - started), False
    workspace = Workspace(plan.output)
    with workspace.claimed(wait), repeatable(plan.execution.device):
        earlier = earlier_result(source, options)
        keeps_weights = earlier is not None and _keeps_its_weights(earlier, plan, mends)
        if earlier and keeps_weights and is_finished_alike(earlier, plan):
            return _finished_report(earlier, plan), True
        added = _added_files(earlier, foreseen)
        if earlier and keeps_weights:
            plan.model.source.fetch_weights()
            report = _finish_again(plan, earlier, workspace, started)
            edited = {}
        elif lack := shortage(foreseen):
            raise MachineError(lack)
        else:
            with plan.model.source.fetching_weights():
                report = _build(plan, workspace, started)
            edited = edited_files(plan.output, earlier) if earlier else {}
        workspace.publish({file: file for file in added} | edited)
    for file, name in edited.items():
        report.notes.append(f"{file} had changed since qtool wrote it, so that version is kept as {name}.")
    return _noting_strays(report, plan), False


def _added_files(earlier: Report | None, plan: Plan) -> list[str]:
    """The user's own files in the output. The job is refused if it would write over one."""
    added = added_files(plan.output, earlier) if earlier else []
    check_names_are_free(plan.output, added, output_files(plan))
    return added


def _finished_report(earlier: Report, plan: Plan) -> Report:
    """With what the folder's own copy leaves out, and for the place where the folder is now."""
    whole = private_record(earlier) or earlier
    folder = str(plan.options.output)
    pairs = zip(whole.by_variant().values(), plan.manifests, strict=True)
    report = joined_report(plan, [each.model_copy(update=usage_keys(plan, own, folder)) for each, own in pairs])
    if whole.page == str(Path(whole.output, PAGE_FILE)):
        report.page = str(Path(folder, PAGE_FILE))
    _noting_strays(report, plan).notes.append(f"{folder} already holds this result, intact, so nothing was done.")
    return report


def _noting_strays(report: Report, plan: Plan) -> Report:
    if found := strays(plan.output, report):
        report.notes.append(
            f"A loader may read {abridged(found)}, which qtool did not write or grade, so `qtool verify` fails "
            "while that is in the folder."
        )
    return report


def finished_result(plan: Plan, device: str) -> Report | None:
    """The report, if the output holds this job's result intact. The plan may be on meta, and the job for `device`."""
    earlier = earlier_result(plan.model.source.name, plan.options)
    return (
        earlier if earlier and _has_intact_weights(earlier, plan, device) and is_finished_alike(earlier, plan) else None
    )


def _has_intact_weights(earlier: Report, plan: Plan, device: str) -> bool:
    made_on = torch.device(earlier.run.device).type if earlier.run else None
    same_job = device.partition(":")[0] in ("auto", "meta", made_on) and has_these_weights(earlier, plan, made_on)
    return same_job and not damage(plan.output, earlier)


def _forecast(plan: Plan, foreseen: Plan, earlier: Report | None, planning_seconds: float) -> Report:
    options = plan.options
    report = joined_report(foreseen, [plan_report(foreseen, manifest) for manifest in foreseen.manifests])
    if (seconds := expected_seconds(foreseen)) is not None:
        report.expected_seconds = math.ceil(planning_seconds + seconds)
    shown = (
        (report.calibration_text, plan.data.calibration or plan.data.survey),
        (report.evaluation_text, plan.data.evaluation),
    )
    for entry, inputs in shown:
        if entry and inputs:
            entry.first_sample = inputs.first_sample
    if options.has_budget:
        report.notes.append("The budget can be met. These schemes are a guess: the run measures each layer first.")
    if earlier and not options.overwrite and _has_intact_weights(earlier, plan, options.device):
        left = "there is nothing to do" if is_finished_alike(earlier, plan) else "they would only be evaluated again"
        report.notes.append(f"{options.output} already holds these weights, so {left}.")
        return report
    if earlier:
        _added_files(earlier, foreseen)
        report.notes.append(f"{options.output} holds an earlier result; replacing it needs --overwrite.")
    if lack := shortage(foreseen):
        report.notes.append(lack)
    return report


def _keeps_its_weights(earlier: Report, plan: Plan, mends: bool) -> bool:
    """Whether the earlier result has this job's weights, intact. Where it has not, it must be free to replace."""
    options = plan.options
    if options.overwrite and not mends:
        return False
    if not has_these_weights(earlier, plan):
        cause = "the result of another source, recipe or text"
    elif faults := damage(plan.output, earlier):
        cause = f"a damaged result ({next(iter(faults.values()))})"
        # A user may have edited a config or the card on purpose.
        suffix = plan.manifest.layout.weight_suffix
        if mends and all(file.endswith(suffix) or not (plan.output / file).exists() for file in faults):
            return False
    else:
        return True
    if options.overwrite:
        return False
    raise InputError(f"{options.output} holds {cause}. Pass --overwrite to replace it, or choose another with -o.")


def _build(planned: Plan, workspace: Workspace, started: float) -> Report:
    """Any error leaves the finished blocks in the workspace, for the next run to go on from."""
    fingerprint = weights_fingerprint(planned)
    journal = Journal(workspace, fingerprint)
    # Settling runs the whole model, which a job that needs no data need not wait for.
    downloads, needs_data = planned.model.source.downloads, planned.data.calibration or planned.data.survey
    settles_late = downloads and downloads.is_unfinished and not needs_data
    plan = with_ties_compared(planned) if settles_late else with_own_text(settled(planned))
    deadline = started + (plan.options.time_limit or math.inf)
    if not journal.take_up(plan):
        journal.begin(Budget(plan).measured() if plan.options.has_budget else plan)
    journal.adopt_shards()

    def stores() -> Stores:
        return Stores(journal.plan.execution, workspace.scratch)

    # The number of threads decides the order of sums.
    with using_threads(journal.progress.threads), journal.recording_behind():
        while not _fits_in_memory(partial(write_weights, journal, stores()), journal):
            journal.go_on_with_less_memory()
        distilled = distil(journal, stores().on_disk, deadline) if plan.distils else [None] * len(journal.outputs)
    if weights_fingerprint(planned) != fingerprint:
        name = planned.model.source.name
        raise InputError(f"The weights or the config of {name} changed during the run. Run again once it is at rest.")
    if settles_late:
        journal.plan = settled(journal.plan)
    if plan.options.time_limit and plan.distils:
        journal.plan = _with_steps_taken(journal.plan, distilled)
    reports = [_rounding_report(journal, *pair, fingerprint) for pair in zip(journal.outputs, distilled, strict=True)]
    return finish(journal.plan, reports, workspace.folder, stores().new, started)


def _fits_in_memory(work: Callable[[], None], journal: Journal) -> bool:
    """False where memory ran out, and the work can go on with less."""
    try:
        work()
    except Exception as error:
        if not (is_out_of_memory(error) and journal.can_take_less_memory):
            raise
        return False
    return True


def _with_steps_taken(plan: Plan, distilled: Sequence[Progress | None]) -> Plan:
    """A recipe that gives these weights with no time limit."""
    steps = max(progress.steps for progress in distilled if progress)
    return replace(plan, recipe=plan.recipe.model_copy(update={"distillation_steps": steps}))


def _rounding_report(journal: Journal, output: Output, distilled: Progress | None, fingerprint: str) -> Report:
    plan, log = journal.plan, output.log
    report, notes = plan_report(plan, output.manifest), []
    for entry in report.stored_tensors:
        entry.note = log.about(output.manifest.packed_layers.get(entry.name))
    if fallen := abridged(log.layers_with(Shortfall.UNREACHED, Shortfall.SINGULAR, Shortfall.LOST_TO_NEAREST)):
        notes.append(f"Nearest rounding was the fallback for {fallen}. The report says why.")
    notes += log.warnings(Shortfall.NO_GUIDE, Shortfall.NO_YAQA, Shortfall.NO_TUNING, Shortfall.NO_DISTILLATION)
    if distilled and distilled.steps:
        notes.append(_distillation_note(distilled, output.manifest.layout.variant))
    report.notes += [*notes, *journal.notes]
    report.run = Run(
        device=str(plan.execution.device),
        calibration_dtype=dtype_name(plan.execution.calibration_dtype) if plan.data.calibration else None,
        cpu_path=cpu_path(),
        micro_batch_tokens=journal.micro_batch_tokens,
        threads=journal.progress.threads,
        processes=plan.execution.processes,
        seconds=0,
        versions={"qtool": VERSION} | {name: version(name) for name in ("torch", "transformers", "numba")},
        fingerprint=fingerprint,
        notes=notes,
        distillation_steps=distilled.steps if distilled else None,
    )
    return report


def _distillation_note(progress: Progress, variant: str | None) -> str:
    start = f"{progress.steps} step{'s' * (progress.steps > 1)} of distillation{f' on {variant}' if variant else ''}"
    if not progress.best_step:
        return f"{start} did not lower the KL on held-aside text, so none was kept."
    return f"{start} took the KL on held-aside text from {progress.kl_before:.3g} to {progress.kl:.3g}."


def _finish_again(planned: Plan, earlier: Report, workspace: Workspace, started: float) -> Report:
    """The same weights, with the files, the evaluation and the gate that are asked for now."""
    plan = settled(planned)
    if plan.chooses_its_recipe:
        chosen = {
            key: earlier.recipe[key] for key in ("layers", "rules", "distillation_steps") if key in earlier.recipe
        }
        plan = plan.with_recipe(Recipe.model_validate(plan.recipe.model_dump() | chosen))
    before, fingerprint = (private_record(earlier) or earlier).by_variant().values(), weights_fingerprint(planned)
    reports = [_kept_report(plan, *pair, fingerprint) for pair in zip(plan.manifests, before, strict=True)]
    renamed = renamed_files(plan.output, earlier)
    workspace.start_from({file: renamed.get(file, file) for file in plan.files})
    report = finish(plan, reports, workspace.folder, Stores(plan.execution, workspace.scratch).new, started)
    for file in renamed:  # it is carried over under the name that the user gave it
        (workspace.folder / file).unlink()
    return report


def _kept_report(plan: Plan, manifest: Manifest, earlier: Report, fingerprint: str) -> Report:
    assert earlier.run
    report = plan_report(plan, manifest)
    how_rounded = {entry.name: entry.note for entry in earlier.stored_tensors}
    for entry in report.stored_tensors:
        entry.note = how_rounded.get(entry.name)
    report.notes += [*earlier.run.notes, "The weights were kept, and the rest made again."]
    if plan.data.own_windows:
        report.calibration_text = earlier.calibration_text
    report.run = earlier.run.model_copy(update={"fingerprint": fingerprint, "seconds": 0})
    if not plan.options.no_eval:
        return report
    # Only the copied files have changed, so the verdict stands.
    verdict = ("ok", "failure", "max_kl", "gate", "evaluation", "evaluation_text")
    return report.model_copy(update={key: getattr(earlier, key) for key in verdict})
