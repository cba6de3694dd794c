"""Turns the checks' findings into one grade, and the grade into the quality gate."""

from typing import TypeVar

from qtool.evaluation.catalog import CHECKS
from qtool.evaluation.check import GRADES
from qtool.evaluation.checks.divergence import by_figures
from qtool.schema.report import STEADY_PREDICTIONS, Domain, Evaluation, Grade

STAND_IN_MAX_KL = 1.5
"""The KL limit on random stand-in inputs, which can show that a model is ruined and nothing finer."""

_STANDARD_ERRORS = 4  # with eight windows, the true KL is further off about once in 200 times
_FEWEST_PREDICTIONS = {"next token": 16, "embeddings": 3}
_DOMAIN_STANDARD_ERRORS = 3
_MEANINGS = {
    "lossless": "In all that was checked, the quantized model behaves as the float one does",
    "close": "In all that was checked, the quantized model is near the float one, and words some answers differently",
    "degraded": "The quantized model is clearly less accurate than the float one",
    "broken": "The quantized model has lost much of what the float one could do",
}
Figures = TypeVar("Figures", Evaluation, Domain)


def graded(found: Evaluation, lacking: str | None, *, is_noise: bool, calibrated: bool | None) -> Evaluation:
    """Returns the evaluation with the grade of its worst finding. `calibrated` is None for another tool's model."""
    findings = (finding for check in CHECKS.values() for finding in check.findings(found))
    worst = max(findings, key=lambda finding: GRADES.index(finding.grade))
    grade = worst.grade
    meaning = f"{_MEANINGS[worst.grade]}: {worst.evidence}."
    next_step = _next_step(grade, calibrated)
    is_surely_broken = found.kl is None or (grade == "broken" and not is_noise)
    if lacking and not is_surely_broken:
        grade = "unjudged"
        meaning = "The model was not tried on the kind of input that it is made for."
        next_step = f"Pass {lacking} with --eval."
    elif found.tokens < _FEWEST_PREDICTIONS.get(found.measure, 1) and not is_surely_broken:
        grade = "unjudged"
        meaning = f"{found.tokens} predictions are too few to judge the model by."
        next_step = "Pass more data with --eval."
    domains = {name: domain.model_copy() for name, domain in found.domains.items()}
    for domain in domains.values():
        if domain.is_measured_well:
            domain.grade = max((each.grade for each in by_figures(domain)), key=GRADES.index)
    return found.model_copy(update={"grade": grade, "meaning": meaning, "next_step": next_step, "domains": domains})


def summary_lines(found: Evaluation) -> dict[str, str]:
    """Returns every check's lines by label, and then what was and was not checked."""
    lines = {label: text for check in CHECKS.values() for label, text in check.lines(found).items()}
    lines |= {"Checked": ", ".join(found.checked), "Not checked": ", ".join(found.not_checked)}
    return {label: text for label, text in lines.items() if text}


def gate_failure(found: Evaluation, max_kl: float | None) -> str | None:
    """Returns why the model fails the quality gate, or None. A user's `max_kl` takes the place of the grade."""
    if found.kl is None:
        return "The quantized model's outputs hold NaN or infinity."
    if found.engine_failure:
        return found.engine_failure
    if max_kl is None and found.grade != "unjudged":
        return f"Its grade is broken. {found.meaning}" if found.grade == "broken" else None
    limit = STAND_IN_MAX_KL if max_kl is None else max_kl
    return f"KL {found.kl:.4g} is above the limit of {limit:g}." if found.kl > limit else None


def is_settled(found: Evaluation, max_kl: float | None) -> bool:
    """True if more text would hardly change the grade or the gate: both hold within several standard errors."""
    if not (found.kl and found.kl_stderr is not None and found.kl_p99 and found.tokens >= STEADY_PREDICTIONS):
        return False
    outcomes = set()
    for direction in (-1, 1):
        moved = _moved(found, direction * _STANDARD_ERRORS)
        in_a_domain = direction * _DOMAIN_STANDARD_ERRORS
        moved.domains = {name: _moved(each, in_a_domain) for name, each in found.domains.items()}
        moved = graded(moved, None, is_noise=False, calibrated=None)
        outcomes.add((moved.grade, gate_failure(moved, max_kl) is None))
    return len(outcomes) == 1


def _moved(figures: Figures, standard_errors: float) -> Figures:
    if not (figures.kl and figures.kl_stderr and figures.kl_p99):
        return figures.model_copy()
    factor = max(0, 1 + standard_errors * figures.kl_stderr / figures.kl)
    top1 = 1 - (1 - figures.top1) * factor**0.5
    return figures.model_copy(update={"kl": figures.kl * factor, "kl_p99": figures.kl_p99 * factor, "top1": top1})


def _next_step(grade: Grade, calibrated: bool | None) -> str:
    if grade == "lossless":
        return "If what was not checked matters, pass --eval, --prompts or --tasks. For a smaller file, try fewer bits."
    if grade == "close":
        return "Try it on your own work, with --eval, --prompts or --tasks."
    if calibrated:
        return "Give it more bits, as with --bits 5 or --method int8, or calibrate on your own data with --calib."
    return "Use a calibrated method, such as the default, or more bits, as with --method int8."
