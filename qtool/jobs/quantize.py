"""Quantize a checkpoint: plan, write, evaluate, publish."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from qtool.devices import resolve_device
from qtool.errors import InputError, MachineError, abridged, machine_faults
from qtool.evaluate import evaluate, weight_errors
from qtool.jobs.integrity import checksums, damage
from qtool.jobs.write import write_folder
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.streamable import runs_in, streamable
from qtool.options import DEFAULT_METHOD, QuantizeOptions
from qtool.outputs.written import Written
from qtool.planning.budget import Budget
from qtool.planning.destination import earlier_result
from qtool.planning.memory import ESTIMATE_MARGIN, machine_bytes
from qtool.planning.plan import Plan, make_bare_plan, make_plan
from qtool.planning.summary import plan_report
from qtool.report import Report, Run
from qtool.storage.checkpoint import dtype_name
from qtool.storage.side_files import REPORT_FILE
from qtool.storage.source import open_source
from qtool.storage.staging import free_bytes, staged
from qtool.validation import validated
from qtool.version import VERSION


def quantize(source: str | Path, method: str = DEFAULT_METHOD, output: str | Path = "out", **flags: Any) -> Report:
    """Quantize the model at `source` into `output`. Flags are the command line's, with underscores.

    With `device="meta"`, only plans. A result that fails the quality gate is kept, and its report has `ok` false.
    """
    options = validated(QuantizeOptions, {"method": method, "output": output, **flags}, "Bad option")
    return run_job(source, options, plan_only=False)


@machine_faults()
def run_job(source: str | Path, options: QuantizeOptions, *, plan_only: bool) -> Report:
    started = time.monotonic()
    recipe, device = options.resolved_recipe(), resolve_device(options.device)
    inputs = [path for path in (options.recipe, options.calib, options.eval) if path]
    earlier = earlier_result(options.output.resolve(), source, inputs)
    opened = open_source(source, options.revision)
    if opened.is_bare:
        plan = make_bare_plan(opened, recipe, options, device)
    else:
        plan = make_plan(opened, recipe, options, device)
    foreseen = Budget(plan).provisional() if options.has_budget else plan
    if plan_only or device.type == "meta":
        report = plan_report(foreseen)
        if options.has_budget:
            report.notes.append("The budget can be met. These schemes are a guess: the run measures each layer first.")
        if earlier:
            report.notes.append(f"{options.output} holds an earlier result; replacing it needs --overwrite.")
        if shortage := _disk_shortage(foreseen) or _memory_shortage(foreseen):
            report.notes.append(shortage)
        return report
    if earlier and not options.overwrite:
        return _reused(earlier, plan)
    if shortage := _disk_shortage(foreseen) or _memory_shortage(foreseen):
        raise MachineError(shortage)
    opened.fetch_weights()
    settled = _settled(plan)
    return _carry_out(Budget(settled).measured() if options.has_budget else settled, plan.fingerprint, started)


def _reused(earlier: Report, plan: Plan) -> Report:
    if not earlier.run or earlier.run.fingerprint != plan.fingerprint:
        cause = "the result of another source, recipe or text"
    elif faults := damage(plan.output, earlier):
        cause = f"a damaged result ({faults[0]})"
    else:
        earlier.notes.append(f"{plan.options.output} already holds this result, intact, so nothing was done.")
        return earlier
    raise InputError(f"{plan.options.output} holds {cause}. Pass --overwrite to replace it, or choose another with -o.")


def _disk_shortage(plan: Plan) -> str | None:
    needed = plan.output_bytes + sum(plan.source.sizes[file] for file in plan.source.side_files)
    if needed <= (free := free_bytes(plan.output)):
        return None
    return f"The output needs {needed / 1e6:,.0f} MB and its disk has {free / 1e6:,.0f} MB. Free some, or use -o."


def _memory_shortage(plan: Plan) -> str | None:
    """Only beyond the estimate's own error, and only where the work is in main memory."""
    needed, held = plan.memory.peak_bytes, machine_bytes()
    if plan.device.type not in ("cpu", "meta") or needed <= ESTIMATE_MARGIN * held:
        return None
    options = {
        "lower --seq-len": plan.calibration or plan.evaluation,
        "pass --no-eval": plan.evaluation,
        "use a data-free --method": plan.calibration,
        "use a larger machine": True,
    }
    ways = ", or ".join(way for way, helps in options.items() if helps)
    return f"The run needs about {needed / 1e9:.1f} GB of memory, and there are {held / 1e9:.1f} GB: {ways}."


def _settled(plan: Plan) -> Plan:
    """The plan, amended by what only the weights can tell."""
    checkpoint = plan.checkpoint
    pairs = plan.outline.duplicates.items()
    if any(not torch.equal(checkpoint.read(one), checkpoint.read(other)) for one, other in pairs):
        plan = make_plan(plan.source, plan.recipe, plan.options, plan.device, compare_ties=True)
        plan.notes.append("The config ties the head to the embedding, but their tensors differ. Both are kept.")
    inputs, planned = plan.calibration or plan.survey or plan.evaluation, plan.outline
    if inputs and isinstance(planned, Skeleton):
        weights, narrow = planned.weights_in(plan.checkpoint), plan.calibration_dtype
        skeleton = streamable(planned, weights, inputs.probe, plan.device)
        plan = replace(plan, outline=skeleton)
        risky = plan.calibration and narrow != torch.float32
        if risky and not runs_in(narrow, skeleton, weights, inputs.batches[-1], plan.device):
            plan = replace(plan, calibration_dtype=torch.float32)
        if skeleton.blocks != planned.blocks:
            plan = replace(plan, memory=replace(plan.memory, spills=False))
            plan.notes.append("This model's blocks cannot run apart, so all of them were held in memory at once.")
    return plan


def _carry_out(plan: Plan, fingerprint: str, started: float) -> Report:
    report = plan_report(plan)
    with staged(plan.output) as folder:
        new_store = _store_maker(folder.parent if plan.memory.spills else None)
        log = write_folder(plan, folder, new_store)
        for entry in report.stored_tensors:
            entry.note = log.about(plan.packed_layers.get(entry.name))
        if fallen := abridged(log.fallbacks):
            report.notes.append(f"Nearest rounding was the fallback for {fallen}. The report says why.")
        if not plan.options.no_eval:
            _measure(plan, Written.open(folder, trusted=plan.options.trust_remote_code), report, new_store)
        report.files = checksums(folder)
        report.run = Run(
            device=str(plan.device),
            calibration_dtype=dtype_name(plan.calibration_dtype) if plan.calibration else None,
            threads=torch.get_num_threads(),
            seconds=round(time.monotonic() - started, 1),
            versions={"qtool": VERSION} | {name: version(name) for name in ("torch", "transformers")},
            fingerprint=fingerprint,
        )
        (folder / REPORT_FILE).write_text(report.to_json() + "\n", encoding="utf-8")
    return report


def _measure(plan: Plan, written: Written, report: Report, new_store: Callable[[], ActivationStore]) -> None:
    checkpoint, skeleton = plan.checkpoint, plan.outline
    if plan.evaluation and isinstance(skeleton, Skeleton):
        weights = skeleton.weights_in(checkpoint)
        report.evaluation = evaluate(skeleton, weights, written, plan.evaluation, plan.device, new_store)
        report.failure = report.evaluation.failure(plan.max_kl)
    else:
        errors = weight_errors(checkpoint, written)
        for entry in report.tensors:
            entry.weight_error = errors.get(entry.name)
        report.failure = "The quantized weights hold NaN or infinity." if None in errors.values() else None
    report.ok = report.failure is None


def _store_maker(scratch: Path | None) -> Callable[[], ActivationStore]:
    return lambda: ActivationStore(Path(tempfile.mkdtemp(dir=scratch)) if scratch else None)
