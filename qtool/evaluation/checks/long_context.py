"""Checks a model at the context length that the user asked for: the KL by position, and retrieval of planted facts.

One long sequence holds the facts at even depths, and ends by asking for each. Teacher forcing scores the answers.
"""

import random
from collections.abc import Iterator
from itertools import count, islice, pairwise
from statistics import fmean
from typing import Any

from qtool.evaluation.check import CheckContext, EvalCheck, Finding, GradeLimits, Outputs
from qtool.evaluation.checks.divergence import KL
from qtool.evaluation.long_pass import longest_that_fits
from qtool.evaluation.teacher_forcing import Script, continued
from qtool.inputs.builtin import builtin_text
from qtool.inputs.chat_form import ChatForm
from qtool.numeric.sampling import evenly
from qtool.schema.report import Evaluation, Grade, LongContext, PositionKl, Retrieval

_PLACES = (
    "harbor", "library", "bakery", "museum", "garage", "stadium", "hospital", "theater", "orchard", "airport",
    "factory", "chapel", "laundry", "kitchen", "observatory", "lighthouse", "vineyard", "prison", "market", "castle",
    "school", "bridge", "cinema", "temple",
)  # fmt: skip
_EXAMPLES = slice(3, None, 6)
"""The facts that are asked for first and not scored, as few-shot examples.

Without them, each answer would be an example for the next, and the count would be well above that of lone questions.
"""
_FIRST_SPAN = 512
_SCORED_IN_A_SPAN = 256
_LEAST_TOKENS = 64
_MOST_SHARE_OF_FACTS = 0.5
_LEAST_RETRIEVED = 4
"""If the float model retrieves fewer facts than this, a loss says little."""
_RETRIEVAL_LOST = GradeLimits(0.1, 0.25, 0.5)


class _Fact:
    """The tokens of a planted statement, of the start that asks for it again, and of the answer."""

    def __init__(self, form: ChatForm, place: str, code: int) -> None:
        start = f"\nThe secret code of the {place} is"
        self.question = continued(form, ".", start)
        self.answer = continued(form, start, f" {code}")
        self.ending = continued(form, f"{start} {code}", ".")
        self.statement = [*self.question, *self.answer, *self.ending, *continued(form, ".", "\n")]


class LongContextCheck(EvalCheck):
    public_keys = ("long_context",)

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self.asked: list[_Fact] = []
        self.answers: list[range] = []
        """The positions of each answer's tokens in the sequence."""
        self._spans: list[range] = []
        if not (context.is_language_model and context.long_context):
            return
        asked = min(context.long_context, context.skeleton.max_positions or context.long_context)
        tokens = longest_that_fits(context.skeleton, asked, context.device)
        if tokens < asked:
            self.left_out = f"The long-context check takes {tokens:,} of the {asked:,} tokens: more needs more memory."
        if tokens >= _LEAST_TOKENS and context.can_run([script := self._script(context.chat_form, tokens)]):
            self.scripts = [script]

    def _script(self, form: ChatForm, tokens: int) -> Script:
        generator = random.Random(0)
        facts = [_Fact(form, place, generator.randrange(10_000, 100_000)) for place in _PLACES]
        while facts and 2 * sum(len(fact.statement) for fact in facts) > _MOST_SHARE_OF_FACTS * tokens:
            facts.pop()
        examples = facts[_EXAMPLES]
        questions = [token for fact in examples for token in (*fact.question, *fact.answer, *fact.ending)]
        self.asked = [fact for fact in facts if fact not in examples]
        generator.shuffle(self.asked)
        for fact in self.asked:
            questions += fact.question
            self.answers.append(range(len(questions), len(questions) + len(fact.answer)))
            questions += fact.answer + fact.ending
        length = tokens - len(questions)
        ids = _text_with_facts(form, facts, length, generator) + questions
        self.answers = [range(length + answer.start, length + answer.stop) for answer in self.answers]
        doubling = (_FIRST_SPAN << power for power in range(tokens.bit_length()))
        ends = [1, *(end for end in doubling if 1.25 * end < length), length]
        self._spans = [range(start, end) for start, end in pairwise(ends)]
        watched = [(position, ids[position]) for answer in self.answers for position in answer]
        return Script(ids, watched, [position for span in self._spans for position in _scored(span)])

    def score(self, expected: Outputs, found: Outputs) -> dict[str, Any]:
        if not self.scripts:
            return {}
        tokens = len(self.scripts[0].ids)
        divergences = iter(found.divergences[0])
        spans = [PositionKl(end=span.stop, kl=fmean(islice(divergences, len(_scored(span))))) for span in self._spans]
        spans[-1].end = tokens
        counts = Retrieval(cases=len(self.answers), float=self._retrieved(expected), quantized=self._retrieved(found))
        return {"long_context": LongContext(tokens=tokens, kl_by_position=spans, retrieval=counts)}

    def _retrieved(self, outputs: Outputs) -> int:
        is_right = (prediction.is_first for prediction in outputs.predictions[0])
        return sum(sum(islice(is_right, len(answer))) == len(answer) for answer in self.answers)

    def coverage(self, evaluation: Evaluation) -> dict[str, bool]:
        if not self.context.long_context:
            return {}
        found = evaluation.long_context
        is_whole = found is not None and not self.left_out
        retrieves = found is not None and found.retrieval.float >= _LEAST_RETRIEVED
        return {"the whole context": is_whole, "retrieval": retrieves}

    @staticmethod
    def findings(evaluation: Evaluation) -> Iterator[Finding]:
        if not (found := evaluation.long_context):
            return
        counts = found.retrieval
        lost = counts.float - counts.quantized
        if counts.float >= _LEAST_RETRIEVED and lost > 1:  # one may be a near tie
            retrieved = f"it retrieves {counts.quantized} facts, and the float model {counts.float}"
            yield from _unless_lossless(_RETRIEVAL_LOST.grade(lost / counts.float), found, retrieved)
        if len(found.kl_by_position) > 1:
            kl = found.kl_by_position[-1].kl
            yield from _unless_lossless(KL.grade(kl), found, f"its KL near the end is {kl:.3g}")

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        if not (found := evaluation.long_context):
            return {}
        counts = found.retrieval
        by_position = ", ".join(f"{each.kl:.3g} up to {each.end:,}" for each in found.kl_by_position)
        retrieved = f"{counts.quantized} of {counts.cases} planted facts, and the float model {counts.float}"
        return {"Long context": f"at {found.tokens:,} tokens it retrieves {retrieved}; the KL is {by_position}"}


def _unless_lossless(grade: Grade, found: LongContext, evidence: str) -> Iterator[Finding]:
    if grade != "lossless":
        yield Finding(grade, f"at {found.tokens:,} tokens {evidence}")


def _scored(span: range) -> list[int]:
    return list(evenly(span, _SCORED_IN_A_SPAN))


def _text_with_facts(form: ChatForm, facts: list[_Fact], length: int, generator: random.Random) -> list[int]:
    """Returns `length` tokens of built-in text, with the facts at even depths, between paragraphs where possible."""
    ids = form.start_ids()
    paragraphs = _paragraphs(form, generator)
    room = length - sum(len(fact.statement) for fact in facts)
    planted = 0
    for index, fact in enumerate(facts):
        depth = planted + room * (2 * index + 1) // (2 * len(facts))
        while len(ids) < depth:
            ids += next(paragraphs)
        del ids[depth + room // (4 * len(facts)) :]
        ids += fact.statement
        planted += len(fact.statement)
    while len(ids) < length:
        ids += next(paragraphs)
    return ids[:length]


def _paragraphs(form: ChatForm, generator: random.Random) -> Iterator[list[int]]:
    """Yields the evaluation text's paragraphs in random order, so that position is not confounded with subject.

    Past about 18,000 tokens the calibration text follows, and past about 80,000 both are repeated.
    """
    for turn in count():
        paragraphs = builtin_text("calibration" if turn % 2 else "evaluation").split("\n\n")
        generator.shuffle(paragraphs)
        yield from (form.encode(f"{paragraph}\n\n") for paragraph in paragraphs)
