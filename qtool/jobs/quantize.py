"""Quantize a checkpoint: plan, write, evaluate, publish."""

import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from qtool.common.devices import using_threads
from qtool.common.errors import InputError, MachineError, abridged, machine_faults
from qtool.common.validation import validated
from qtool.evaluation.evaluate import evaluate, weight_errors
from qtool.jobs.companions import write_companions, write_pages
from qtool.jobs.integrity import additions, checksums, damage
from qtool.jobs.journal import Journal
from qtool.jobs.write import write_weights
from qtool.methods.log import Shortfall
from qtool.model.store import ActivationStore
from qtool.model.stream import MICRO_BATCH_TOKENS
from qtool.numeric.products import cpu_path
from qtool.outputs.written import Written
from qtool.planning.budget import Budget
from qtool.planning.destination import earlier_result
from qtool.planning.plan import Plan, plan_job
from qtool.planning.settle import settled
from qtool.planning.shortages import shortage
from qtool.planning.summary import plan_report
from qtool.schema.options import DEFAULT_METHOD, QuantizeOptions
from qtool.schema.report import Report, Run, write_report
from qtool.storage.checkpoint import dtype_name
from qtool.storage.disk import remove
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
    options.resolved_recipe()
    earlier = earlier_result(source, options)
    plan = plan_job(source, options)
    foreseen = Budget(plan).provisional() if options.has_budget else plan
    if plan_only or plan.execution.device.type == "meta":
        finished = finished_result(plan, "auto" if options.device == "meta" else options.device)
        return _forecast(foreseen, earlier, is_done=finished is not None and not options.overwrite), False
    workspace, fingerprint = Workspace(plan.output), plan.fingerprint
    with workspace.claimed(wait):
        earlier = earlier_result(source, options)
        if earlier and _serves(earlier, plan, mends):
            earlier.notes.append(f"{options.output} already holds this result, intact, so nothing was done.")
            return earlier, True
        if lack := shortage(foreseen):
            raise MachineError(lack)
        try:
            report = _build(settled(plan), workspace, fingerprint, started)
            if plan.fingerprint != fingerprint:
                raise InputError(f"{plan.model.source.name} changed during the run. Run again once it is at rest.")
        except InputError:
            remove(workspace.root)  # the way out is another input, which starts afresh
            raise
        workspace.publish(additions(plan.output, earlier) if earlier else [])
    return report, False


def finished_result(plan: Plan, device: str) -> Report | None:
    """The report, if the output holds this job's result intact. The plan may be on meta, and the job for `device`."""
    earlier = earlier_result(plan.model.source.name, plan.options)
    if earlier is None or earlier.run is None:
        return None
    made_on = torch.device(earlier.run.device).type
    same_job = device.partition(":")[0] in ("auto", made_on) and earlier.run.fingerprint == plan.fingerprint_on(made_on)
    return earlier if same_job and not damage(plan.output, earlier) else None


def _forecast(plan: Plan, earlier: Report | None, *, is_done: bool) -> Report:
    report = plan_report(plan)
    if plan.options.has_budget:
        report.notes.append("The budget can be met. These schemes are a guess: the run measures each layer first.")
    if is_done:
        report.notes.append(f"{plan.options.output} already holds this result, so there is nothing to do.")
    elif earlier:
        report.notes.append(f"{plan.options.output} holds an earlier result; replacing it needs --overwrite.")
    if not is_done and (lack := shortage(plan)):
        report.notes.append(lack)
    return report


def _serves(earlier: Report, plan: Plan, mends: bool) -> bool:
    """Whether the earlier result is this one. Where it is not, it must be free to replace."""
    options = plan.options
    if options.overwrite and not mends:
        return False
    if not earlier.run or earlier.run.fingerprint != plan.fingerprint:
        cause = "the result of another source, recipe or text"
    elif faults := damage(plan.output, earlier):
        cause = f"a damaged result ({next(iter(faults.values()))})"
        # A user may have edited a config or the card on purpose.
        if mends and all(
            file.endswith(plan.manifest.layout.weight_suffix) or not (plan.output / file).exists() for file in faults
        ):
            return False
    else:
        return True
    if options.overwrite:
        return False
    raise InputError(f"{options.output} holds {cause}. Pass --overwrite to replace it, or choose another with -o.")


def _build(plan: Plan, workspace: Workspace, fingerprint: str, started: float) -> Report:
    journal, folder = Journal(workspace, fingerprint), workspace.folder
    if not journal.take_up(plan):
        journal.begin(Budget(plan).measured() if plan.options.has_budget else plan)
    journal.adopt_shards()
    plan, progress = journal.plan, journal.progress
    new_store = _store_maker(workspace.scratch if plan.execution.memory.spills else None)
    with using_threads(progress.threads):  # their number decides the order of sums
        write_weights(journal, new_store)
    write_companions(plan, folder)
    report = plan_report(plan)
    for entry in report.stored_tensors:
        entry.note = progress.log.about(plan.manifest.packed_layers.get(entry.name))
    to_nearest = progress.log.layers_with(Shortfall.UNREACHED, Shortfall.SINGULAR, Shortfall.LOST_TO_NEAREST)
    if fallen := abridged(to_nearest):
        report.notes.append(f"Nearest rounding was the fallback for {fallen}. The report says why.")
    report.notes += progress.log.warnings(Shortfall.NO_YAQA, Shortfall.NO_TUNING)
    report.notes += journal.notes
    if not plan.options.no_eval:
        _measure(plan, Written.open(folder, trusted=plan.options.trust_remote_code), report, new_store)
    report.run = Run(
        device=str(plan.execution.device),
        calibration_dtype=dtype_name(plan.execution.calibration_dtype) if plan.data.calibration else None,
        cpu_path=cpu_path(),
        micro_batch_tokens=MICRO_BATCH_TOKENS,
        threads=progress.threads,
        seconds=round(time.monotonic() - started, 1),
        versions={"qtool": VERSION} | {name: version(name) for name in ("torch", "transformers", "numba")},
        fingerprint=fingerprint,
    )
    write_pages(plan, report, folder)
    report.files = checksums(folder)
    write_report(report, folder)
    return report


def _measure(plan: Plan, written: Written, report: Report, new_store: Callable[[], ActivationStore]) -> None:
    if plan.data.evaluation:
        skeleton, weights = plan.model.outline.skeleton, plan.model.weights
        report.evaluation = evaluate(skeleton, weights, written, plan.data.evaluation, plan.execution.device, new_store)
        report.failure = report.evaluation.failure(plan.max_kl)
    else:
        errors = weight_errors(plan.model.checkpoint, written)
        for entry in report.tensors:
            entry.weight_error = errors.get(entry.name)
        report.failure = "The quantized weights hold NaN or infinity." if None in errors.values() else None
    report.ok = report.failure is None


def _store_maker(scratch: Path | None) -> Callable[[], ActivationStore]:
    if scratch:
        scratch.mkdir(exist_ok=True)
    return lambda: ActivationStore(Path(tempfile.mkdtemp(dir=scratch)) if scratch else None)
