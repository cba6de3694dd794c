"""From figures to a grade, and from a grade to the quality gate. `benchmarks/grades` gives the evidence."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from qtool.schema.report import STEADY_PREDICTIONS, Domain, Evaluation, Grade, Thinking, ToolCalls

GRADES: tuple[Grade, ...] = ("lossless", "close", "degraded", "broken")


class GradeLimits(NamedTuple):
    """The most that a figure may be in each grade. Beyond the last, a model is broken."""

    lossless: float
    close: float
    degraded: float

    def grade(self, value: float) -> Grade:
        return GRADES[sum(value > limit for limit in self)]


KL = GradeLimits(0.01, 0.15, 0.5)
KL_P99 = GradeLimits(0.1, 1.5, 7.5)
TOP1_MISSES = GradeLimits(0.07, 0.25, 0.5)
WORD_ERROR = GradeLimits(0.02, 0.1, 0.35)
COSINE_DISTANCE = GradeLimits(0.002, 0.03, 0.15)
NEIGHBOUR_MISSES = GradeLimits(0.04, 0.15, 0.35)
STAND_IN_MAX_KL = 1.5
"""The gate on random noise, which can show that a model is ruined and nothing finer."""

_STANDARD_ERRORS = 4
"""With eight windows, the truth lies this far off about once in 200 times."""
_FEWEST_PREDICTIONS = {"next token": 16, "embeddings": 3}
_DOMAIN_STANDARD_ERRORS = 3
_FEWEST_CALLS = 6
"""A float model that makes fewer of the right calls leaves too few to lose."""
_CALLS_LOST = GradeLimits(0, 0.1, 0.5)
"""The share of the float model's right replies that is lost."""
_CALLS_LOST_BY_CHANCE = 2
_LEAST_CHANCE_OF_ENDING = 0.25
_ENDING_LOST = GradeLimits(0.1, 0.4, 0.8)
DOMAIN_NAMES = {"prose": "prose", "chat": "chat", "code": "code", "multilingual": "other languages"}
_MEANINGS = {
    "lossless": "In all that was checked, the quantized model behaves as the float one does",
    "close": "In all that was checked, the quantized model is near the float one, and words some answers differently",
    "degraded": "The quantized model is clearly less accurate than the float one",
    "broken": "The quantized model has lost much of what the float one could do",
}
Figures = TypeVar("Figures", Evaluation, Domain)


class Finding(NamedTuple):
    grade: Grade
    evidence: str


def graded(found: Evaluation, lacking: str | None, *, is_noise: bool, calibrated: bool | None) -> Evaluation:
    """The worst of its figures decides. `calibrated` is None for another tool's model."""
    worst = max(_findings(found), key=lambda finding: GRADES.index(finding.grade))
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
    domains = {name: _graded_domain(domain) for name, domain in found.domains.items()}
    return found.model_copy(update={"grade": grade, "meaning": meaning, "next_step": next_step, "domains": domains})


def _graded_domain(domain: Domain) -> Domain:
    if not domain.is_measured_well:
        return domain
    return domain.model_copy(update={"grade": max((each.grade for each in _by_figures(domain)), key=GRADES.index)})


def judges_tool_calls(counts: ToolCalls | None) -> bool:
    return counts is not None and counts.float_calls >= _FEWEST_CALLS


def judges_thinking(thinking: Thinking | None) -> bool:
    return thinking is not None and thinking.float.ends >= _LEAST_CHANCE_OF_ENDING


def gate_failure(found: Evaluation, max_kl: float | None) -> str | None:
    """Why the model fails the quality gate, if it does. A user's limit takes the place of the grade."""
    if found.kl is None:
        return "The quantized model's outputs hold NaN or infinity."
    if max_kl is None and found.grade != "unjudged":
        return f"Its grade is broken. {found.meaning}" if found.grade == "broken" else None
    limit = STAND_IN_MAX_KL if max_kl is None else max_kl
    return f"KL {found.kl:.4g} is above the limit of {limit:g}." if found.kl > limit else None


def is_settled(found: Evaluation, max_kl: float | None) -> bool:
    """Whether more text would hardly change the grade or the gate: both hold with every error larger, or smaller."""
    if not (found.kl and found.kl_stderr is not None and found.kl_p99 and found.tokens >= STEADY_PREDICTIONS):
        return False
    outcomes = set()
    for direction in (-1, 1):
        moved = _moved(found, direction * _STANDARD_ERRORS)
        moved.domains = {
            name: _moved(each, direction * _DOMAIN_STANDARD_ERRORS) for name, each in found.domains.items()
        }
        moved = graded(moved, None, is_noise=False, calibrated=None)
        outcomes.add((moved.grade, gate_failure(moved, max_kl) is None))
    return len(outcomes) == 1


def _moved(figures: Figures, standard_errors: float) -> Figures:
    if not (figures.kl and figures.kl_stderr and figures.kl_p99):
        return figures.model_copy()
    factor = max(0, 1 + standard_errors * figures.kl_stderr / figures.kl)
    top1 = 1 - (1 - figures.top1) * factor**0.5
    return figures.model_copy(update={"kl": figures.kl * factor, "kl_p99": figures.kl_p99 * factor, "top1": top1})


def _findings(found: Evaluation) -> Iterator[Finding]:
    """Of those with the worst grade, the summary names the first."""
    if found.kl is None:
        yield Finding("broken", "its outputs hold NaN or infinity")
        return
    if found.measure == "embeddings":
        cosine = found.cosine or 0
        yield Finding(COSINE_DISTANCE.grade(1 - cosine), f"the mean cosine between their embeddings is {cosine:.4f}")
        if found.neighbour_overlap is not None and found.tokens >= STEADY_PREDICTIONS / 10:
            overlap = found.neighbour_overlap
            yield Finding(
                NEIGHBOUR_MISSES.grade(1 - overlap), f"a search keeps {overlap:.0%} of its nearest neighbours"
            )
        return
    if found.word_error is not None:
        yield Finding(
            WORD_ERROR.grade(found.word_error), f"its transcripts have a word error of {found.word_error:.1%}"
        )
    yield from _by_tool_calls(found.tool_calls)
    yield from _by_thinking(found.thinking)
    for name, domain in sorted(found.domains.items(), key=lambda item: -(item[1].kl or 0)):
        for each in _by_figures(domain) if domain.is_measured_well else ():
            yield Finding(each.grade, f"on {DOMAIN_NAMES[name]}, its worst domain, {each.evidence}")
    yield from _by_figures(found)
    faulty = sum(bool(reply.faults) for reply in found.replies)
    if faulty > len(found.replies) / 2 and faulty > 2 and found.kl > KL.lossless:
        yield Finding(
            "degraded", f"{faulty} of {len(found.replies)} replies loop, are empty, never stop or never answer"
        )
    for score in found.tasks:
        drop = score.float - score.quantized
        if score.metric.startswith(("acc", "exact_match")) and drop > max(0.05, 3 * (score.difference_stderr or 1)):
            yield Finding("degraded", f"{score.task} falls from {score.float:.1%} to {score.quantized:.1%}")


def _by_figures(found: Evaluation | Domain) -> Iterator[Finding]:
    if found.kl is None:
        yield Finding("broken", "its outputs hold NaN or infinity")
        return
    by_kl = KL.grade(found.kl)
    yield Finding(by_kl, f"its KL is {found.kl:.3g}")
    if found.tokens >= STEADY_PREDICTIONS and found.kl_p99 is not None:
        by_tail = _at_most_one_worse(KL_P99.grade(found.kl_p99), by_kl)
        yield Finding(by_tail, f"one prediction in a hundred has a KL above {found.kl_p99:.3g}")
    # Where the float model is itself undecided, first choices flip at no cost, and the KL shows that.
    if found.tokens >= STEADY_PREDICTIONS and by_kl != "lossless":
        by_top1 = _at_most_one_worse(TOP1_MISSES.grade(1 - found.top1), by_kl)
        yield Finding(by_top1, f"their first choices agree {found.top1:.0%} of the time")


def _by_tool_calls(counts: ToolCalls | None) -> Iterator[Finding]:
    if not (counts and judges_tool_calls(counts)):
        return
    lost = counts.float_calls - counts.quantized_calls
    if lost > 0:
        evidence = (
            f"it makes {counts.quantized_calls} right tool calls, where the float model makes {counts.float_calls}"
        )
        yield Finding(
            _CALLS_LOST.grade(lost / counts.float_calls) if lost > _CALLS_LOST_BY_CHANCE else "close", evidence
        )
    if counts.float - counts.quantized - lost > _CALLS_LOST_BY_CHANCE:
        yield Finding("degraded", "it makes tool calls where none is needed, and the float model does not")


def _by_thinking(thinking: Thinking | None) -> Iterator[Finding]:
    if not (thinking and judges_thinking(thinking)):
        return
    before = thinking.float
    after = thinking.quantized
    if (grade := _ENDING_LOST.grade(1 - after.ends / before.ends)) != "lossless":
        yield Finding(
            grade, f"it ends its thinking {after.ends:.0%} of the time, and the float model {before.ends:.0%}"
        )
    if before.answers - after.answers > thinking.cases / 2:
        yield Finding("broken", f"after thinking it gives {after.answers} right answers of {thinking.cases}")


def _at_most_one_worse(grade: Grade, than: Grade) -> Grade:
    return GRADES[min(GRADES.index(grade), GRADES.index(than) + 1)]


def _next_step(grade: Grade, calibrated: bool | None) -> str:
    if grade == "lossless":
        return "If what was not checked matters, pass --eval, --prompts or --tasks. For a smaller file, try fewer bits."
    if grade == "close":
        return "Try it on your own work, with --eval, --prompts or --tasks."
    if calibrated:
        return "Give it more bits, as with --bits 5 or --method int8, or calibrate on your own data with --calib."
    return "Use a calibrated method, such as the default, or more bits, as with --method int8."
