"""Checks with teacher forcing that a reasoning model still ends its thinking and answers."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any, NamedTuple

from qtool.evaluation.check import CheckContext, EvalCheck, Finding, GradeLimits, Outputs
from qtool.evaluation.teacher_forcing import Prediction, Script
from qtool.inputs.chat_form import ChatForm, TemplateError, shared_start
from qtool.inputs.shapes import Chat
from qtool.schema.report import Evaluation, Thinking, Thoughts

_MIN_CHANCE_OF_ENDING = 0.25
_ENDING_LOST = GradeLimits(0.1, 0.4, 0.8)
# Each thought has its result after one paragraph, and then only checks it. So the model may end after any paragraph.
_PROBLEMS = (
    (
        "What is 17 + 26?",
        "Okay, I need to add 17 and 26. The ones give 7 + 6 = 13, so I write 3 and carry 1. "
        "The tens give 1 + 2 + 1 = 4. So the sum is 43.",
        "Let me check that another way. 17 + 20 is 37, and 37 + 6 is 43. That agrees.",
        "One more check: 43 - 26 = 17, which is the first number. So the answer is 43.",
        "All the methods give the same result, so I'm confident. The answer is 43.",
        "43",
    ),
    (
        "A box holds 8 eggs. How many eggs are in 7 boxes?",
        "Okay, each box holds 8 eggs and there are 7 boxes, so I multiply. 7 times 8 is 56. So there are 56 eggs.",
        "Let me verify by counting in eights: 8, 16, 24, 32, 40, 48, 56. Yes, that is 56.",
        "Dividing back, 56 / 7 = 8 eggs in a box. So the answer is 56.",
        "I don't see any trick in the question, so I'm confident. The answer is 56.",
        "56",
    ),
    (
        "Which planet is closest to the Sun?",
        "Okay, the user asks which planet is closest to the Sun. The order is Mercury, Venus, Earth, Mars, "
        "and then the outer planets. So it is Mercury.",
        "Let me make sure. Venus is hotter, because of its atmosphere, but it is farther out. Mercury is the closest.",
        "Mercury orbits at about 0.39 AU, and Venus at 0.72 AU. So the answer is Mercury.",
        "There is nothing else to consider. I'll give the answer directly, which is Mercury.",
        "Mercury",
    ),
    (
        "Today is Monday. What day is it in three days?",
        "Okay, today is Monday. One day later is Tuesday, two days later is Wednesday, "
        "and three days later is Thursday. So it is Thursday.",
        "Let me check with numbers. If Monday is day 1, then 1 + 3 = 4, and day 4 is Thursday.",
        "Counting back three days from Thursday gives Monday again. So the answer is Thursday.",
        "Everything agrees, so I'm confident. The answer is Thursday.",
        "Thursday",
    ),
)
"""The built-in, model-written problems. Each has a question, the paragraphs of a thought, and the answer."""
_GOING_ON = "\n\nWait"
_BEFORE_THE_ANSWER = "The answer is"


class _ThinkingCase(NamedTuple):
    script: Script
    """The script that watches the first token of each possible ending, the rest of the last one, and the answer."""
    lengths: list[int]
    """The thought's length in tokens after each paragraph."""
    answer_tokens: int

    def outcome(self, seen: list[Prediction]) -> tuple[float, float, bool]:
        turns = seen[: len(self.lengths)]
        closing = seen[len(self.lengths) : -self.answer_tokens]
        closes = math.prod(each.probability for each in closing)
        has_ended = 0.0
        tokens = 0.0
        for turn, (start, end) in zip(turns, pairwise([0, *self.lengths]), strict=True):
            tokens += (1 - has_ended) * (end - start)
            has_ended += (1 - has_ended) * turn.probability * closes
        return has_ended, tokens, all(each.is_first for each in seen[-self.answer_tokens :])


class ThinkingCheck(EvalCheck):
    public_keys = ("thinking",)

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._applies = context.is_language_model and bool(context.chat_form.thought)
        self.cases: list[_ThinkingCase] = []
        with suppress(TemplateError):
            self.cases = [_case(context.chat_form, *problem) for problem in _PROBLEMS if self._applies]
        scripts = [case.script for case in self.cases]
        self.scripts = scripts if context.can_run(scripts) else []

    def score(self, expected: Outputs, found: Outputs) -> dict[str, Any]:
        if not self.scripts:
            return {}
        before, after = (self._thoughts(each.predictions) for each in (expected, found))
        return {"thinking": Thinking(cases=len(self.cases), float=before, quantized=after)}

    def coverage(self, evaluation: Evaluation) -> dict[str, bool]:
        is_judged = evaluation.thinking is not None and evaluation.thinking.float.ends >= _MIN_CHANCE_OF_ENDING
        return {"the end of thinking": is_judged} if self._applies else {}

    @staticmethod
    def findings(evaluation: Evaluation) -> Iterator[Finding]:
        thinking = evaluation.thinking
        if thinking is None or thinking.float.ends < _MIN_CHANCE_OF_ENDING:
            return
        before = thinking.float
        after = thinking.quantized
        if (grade := _ENDING_LOST.grade(1 - after.ends / before.ends)) != "lossless":
            evidence = f"it ends its thinking {after.ends:.0%} of the time, and the float model {before.ends:.0%}"
            yield Finding(grade, evidence)
        if before.answers - after.answers > thinking.cases / 2:
            yield Finding("broken", f"after thinking it gives {after.answers} right answers of {thinking.cases}")

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        parts = []
        if thinking := evaluation.thinking:
            before = thinking.float
            after = thinking.quantized
            parts.append(
                f"along {thinking.cases} written thoughts it ends {after.ends:.0%} of the time, after about "
                f"{after.tokens:.0f} tokens, and answers {after.answers}; "
                f"the float model has {before.ends:.0%}, {before.tokens:.0f} and {before.answers}"
            )
        if lengths := [reply.thinking_tokens for reply in evaluation.replies if reply.thinking_tokens]:
            float_mean, mean = map(fmean, zip(*lengths, strict=True))
            parts.append(f"its own replies think for {mean:.0f} tokens, and the float model's for {float_mean:.0f}")
        return {"Thinking": "; ".join(parts)}

    def _thoughts(self, seen: list[list[Prediction]]) -> Thoughts:
        ends, tokens, answers = zip(*map(_ThinkingCase.outcome, self.cases, seen), strict=True)
        return Thoughts(ends=fmean(ends), tokens=fmean(tokens), answers=sum(answers))


def _case(form: ChatForm, question: str, *parts: str) -> _ThinkingCase:
    assert form.thought
    *paragraphs, answer = parts
    closing = form.thought.closing
    prompt = form.before_a_thought(Chat([{"role": "user", "content": question}]))
    texts = [prompt + thought for thought in accumulate(paragraphs, lambda before, more: f"{before}\n\n{more}")]
    # A tokenizer may join a full stop with the line ends after it, so the ways part before the closing tag.
    endings = [form.encode(text + closing.rstrip()) for text in texts]
    forks = [shared_start(ending, form.encode(text + _GOING_ON)) for text, ending in zip(texts, endings, strict=True)]
    watched = [(fork, ending[fork]) for fork, ending in zip(forks, endings, strict=True)]
    watched += list(enumerate(endings[-1]))[forks[-1] + 1 :]
    # A model is free to put its answer in bold, so that is written for it.
    lead = f"{texts[-1]}{closing}{_BEFORE_THE_ANSWER} **"
    ids = form.encode(lead + answer)
    of_the_answer = list(enumerate(ids))[shared_start(ids, form.encode(lead)) :]
    start = len(form.encode(prompt))
    return _ThinkingCase(Script(ids, watched + of_the_answer), [fork - start for fork in forks], len(of_the_answer))
