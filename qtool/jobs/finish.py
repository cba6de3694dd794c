"""All that follows the weights: the files beside them, the evaluation, the gate and the report."""

import time
from collections.abc import Callable
from pathlib import Path

from qtool.evaluation.evaluate import weight_errors
from qtool.evaluation.examiner import Examiner
from qtool.evaluation.grade import gate_failure
from qtool.jobs.companions import write_companions, write_pages
from qtool.jobs.integrity import checksums
from qtool.model.store import ActivationStore
from qtool.outputs.written import Written
from qtool.planning.fingerprints import finishing_fingerprint
from qtool.planning.plan import Plan
from qtool.schema.report import Report, write_report

_NEAR_CHANCE = 0.1
"""Of the vocabulary's size, which is the perplexity of guessing."""


def finish(plan: Plan, report: Report, folder: Path, new_store: Callable[[], ActivationStore], started: float) -> None:
    """`folder` has the weights. `report` tells how they were made, and gets the rest."""
    assert report.run
    report.run.finishing_fingerprint = finishing_fingerprint(plan)
    write_companions(plan, folder)
    if not plan.options.no_eval:
        _measure(plan, Written.open(folder, trusted=plan.options.trust_remote_code), report, new_store)
    report.run.seconds = round(report.run.seconds + time.monotonic() - started, 1)
    write_pages(plan, report, folder)
    report.files = checksums(folder)
    write_report(report, folder)


def _measure(plan: Plan, written: Written, report: Report, new_store: Callable[[], ActivationStore]) -> None:
    model = plan.model
    if plan.data.exam:
        skeleton, device = model.outline.skeleton, plan.execution.device
        examiner = Examiner(skeleton, model.weights, model.source.folder, plan.data.exam, device, new_store)
        report.evaluation = examiner.judge(written, calibrated=plan.pipeline.compensates)
        float_ppl = report.evaluation.float_ppl
        if float_ppl and float_ppl > _NEAR_CHANCE * skeleton.vocabulary:
            warning = (
                f"The float model is itself near chance on the evaluation text: its perplexity is {float_ppl:,.0f}."
            )
            report.notes.insert(
                0, f"{warning} Check the source and its tokenizer, since the grade only compares the two."
            )
        report.failure = gate_failure(report.evaluation, plan.max_kl)
    else:
        errors = weight_errors(model.checkpoint, written)
        for entry in report.tensors:
            entry.weight_error = errors.get(entry.name)
        report.failure = "The quantized weights hold NaN or infinity." if None in errors.values() else None
    report.ok = report.failure is None
