"""Evaluates the folder that a run has written, and applies the gate."""

from qtool.evaluation.evaluate import weight_errors
from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.grade import gate_failure
from qtool.jobs.quantize.stores import Stores
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.planning.plan import Plan
from qtool.planning.summary import text_entry
from qtool.schema.report import Report
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.workspace import Workspace

_NEAR_CHANCE = 0.1
"""Of the vocabulary's size, which is the perplexity of guessing."""


def evaluate(plan: Plan, reports: list[Report], workspace: Workspace) -> None:
    """Adds the verdict to the report of each of the plan's models."""
    if plan.options.no_eval:
        return
    trusted = plan.options.trust_remote_code
    outline = plan.model.outline
    models = [Written.open(workspace.folder, trusted=trusted, variant=each.layout.variant) for each in plan.manifests]
    if isinstance(outline, Skeleton) and plan.data.suite:
        new_store = Stores(plan.execution, workspace.scratch).new
        folder = plan.model.source.folder
        device = plan.execution.device
        _grade(
            plan, Evaluator(outline, plan.model.weights, folder, plan.data.suite, device, new_store), models, reports
        )
    else:
        for written, report in zip(models, reports, strict=True):
            _compare_weights(plan.model.checkpoint, written, report)


def _grade(plan: Plan, evaluator: Evaluator, models: list[Written], reports: list[Report]) -> None:
    few = plan.data.first_look
    calibrated = plan.recipe.rounding != "nearest"
    if few and (evaluations := evaluator.judge_briefly(models, few, plan.max_kl, calibrated=calibrated)):
        for report in reports:
            report.evaluation_text = text_entry(few, plan.options.text_column)
    else:
        evaluations = evaluator.judge(models, calibrated=calibrated)
    for report, evaluation in zip(reports, evaluations, strict=True):
        report.evaluation = evaluation
        report.failure = gate_failure(evaluation, plan.max_kl)
        report.ok = report.failure is None
    float_ppl = evaluations[0].float_ppl
    if float_ppl and float_ppl > _NEAR_CHANCE * evaluator.skeleton.vocabulary:
        warning = f"The float model is itself near chance on the evaluation text: its perplexity is {float_ppl:,.0f}."
        reports[0].notes.insert(
            0, f"{warning} Check the source and its tokenizer, since the grade only compares the two."
        )


def _compare_weights(source: Checkpoint, written: Written, report: Report) -> None:
    errors = weight_errors(source, written)
    for entry in report.tensors:
        entry.weight_error = errors.get(entry.name)
    report.failure = "The quantized weights hold NaN or infinity." if None in errors.values() else None
    report.ok = report.failure is None
