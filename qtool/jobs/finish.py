"""All that follows the weights: the files beside them, the evaluation, the gate and the report."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path

from qtool.evaluation.evaluate import weight_errors
from qtool.evaluation.exam import Exam
from qtool.evaluation.examiner import Examiner
from qtool.evaluation.grade import gate_failure
from qtool.jobs.companions import write_companions, write_pages
from qtool.jobs.integrity import checksums
from qtool.jobs.private_record import keep_private_record
from qtool.jobs.public_report import public_report
from qtool.model.store import ActivationStore
from qtool.outputs.written import Written
from qtool.pages.report_page import PAGE_FILE
from qtool.planning.fingerprints import finishing_fingerprint
from qtool.planning.plan import Plan
from qtool.planning.summary import joined_report, text_entry
from qtool.schema.report import Report, write_report

_NEAR_CHANCE = 0.1
"""Of the vocabulary's size, which is the perplexity of guessing."""


def finish(
    plan: Plan, reports: list[Report], folder: Path, new_store: Callable[[], ActivationStore], started: float
) -> Report:
    """`folder` has the weights. `reports` tell how each model of the plan was made, and get the rest."""
    finishing = finishing_fingerprint(plan)
    write_companions(plan, folder)
    if not plan.options.no_eval:
        trusted = plan.options.trust_remote_code
        models = [Written.open(folder, trusted=trusted, variant=each.layout.variant) for each in plan.manifests]
        if plan.data.exam:
            _evaluate(plan, plan.data.exam, models, reports, new_store)
        else:
            for written, report in zip(models, reports, strict=True):
                _compare_weights(plan, written, report)
    record = uuid.uuid4().hex
    for report in reports:
        assert report.run
        report.private_record, report.run.finishing_fingerprint = record, finishing
        report.run.seconds = round(report.run.seconds + time.monotonic() - started, 1)
    return _write_reports(plan, reports, folder)


def _write_reports(plan: Plan, reports: list[Report], folder: Path) -> Report:
    """The public one goes into the folder, and the whole one is kept apart and returned."""
    pairs = zip(reports, plan.manifests, strict=True)
    public = joined_report(plan, [public_report(report, plan, manifest) for report, manifest in pairs])
    write_pages(plan, public, folder)
    public.files = checksums(folder)
    write_report(public, folder)
    whole = joined_report(plan, reports)
    whole.files, whole.seal, whole.page = public.files, public.seal, str(plan.options.output / PAGE_FILE)
    keep_private_record(whole, with_a_page=whole.evaluation != public.evaluation)
    return whole


def _evaluate(
    plan: Plan, exam: Exam, models: list[Written], reports: list[Report], new_store: Callable[[], ActivationStore]
) -> None:
    model, skeleton = plan.model, plan.model.outline.skeleton
    examiner = Examiner(skeleton, model.weights, model.source.folder, exam, plan.execution.device, new_store)
    few, calibrated = plan.data.first_look, plan.pipeline.compensates
    if few and (evaluations := examiner.judge_briefly(models, few, plan.max_kl, calibrated=calibrated)):
        for report in reports:
            report.evaluation_text = text_entry(few, plan.options.text_column)
    else:
        evaluations = examiner.judge(models, calibrated=calibrated)
    for report, evaluation in zip(reports, evaluations, strict=True):
        report.evaluation, report.failure = evaluation, gate_failure(evaluation, plan.max_kl)
        report.ok = report.failure is None
    float_ppl = evaluations[0].float_ppl
    if float_ppl and float_ppl > _NEAR_CHANCE * skeleton.vocabulary:
        warning = f"The float model is itself near chance on the evaluation text: its perplexity is {float_ppl:,.0f}."
        reports[0].notes.insert(
            0, f"{warning} Check the source and its tokenizer, since the grade only compares the two."
        )


def _compare_weights(plan: Plan, written: Written, report: Report) -> None:
    errors = weight_errors(plan.model.checkpoint, written)
    for entry in report.tensors:
        entry.weight_error = errors.get(entry.name)
    report.failure = "The quantized weights hold NaN or infinity." if None in errors.values() else None
    report.ok = report.failure is None
