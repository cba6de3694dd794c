"""The interface of an evaluation check. A new one subclasses `EvalCheck` in `checks/`, and joins `catalog.py`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from qtool.evaluation.teacher_forcing import Prediction, Script
from qtool.inputs.batches import Inputs
from qtool.inputs.chat_form import ChatForm
from qtool.model.structure.skeleton import Skeleton
from qtool.schema.options import EvaluationOptions
from qtool.schema.report import Evaluation, Grade

GRADES: tuple[Grade, ...] = ("lossless", "close", "degraded", "broken")


class GradeLimits(NamedTuple):
    """The largest value that a figure may have in each grade. Beyond the last, a model is broken."""

    lossless: float
    close: float
    degraded: float

    def grade(self, value: float) -> Grade:
        return GRADES[sum(value > limit for limit in self)]


class Finding(NamedTuple):
    """A grade, with its evidence as a clause such as "its KL is 0.1". The worst finding is the model's grade."""

    grade: Grade
    evidence: str


class WholeModelCost(NamedTuple):
    """The memory that generating text takes, since it cannot be done one block at a time."""

    nbytes: int
    holds_floats: bool
    """True if both models are held as floats. Otherwise one stays packed, and the float one is streamed."""
    available: float
    at_no_cost: float
    """The bytes that can be used without raising the evaluation's peak memory."""
    dtype: torch.dtype
    """The dtype in which a model's floats are held."""

    def __str__(self) -> str:
        return f"the whole model in memory, {self.nbytes / 1e9:.1f} GB"


@dataclass(frozen=True)
class CheckContext:
    """The model, data and options that an evaluation check can use before any weight is read."""

    folder: Path
    """The folder with the model's config and tokenizer."""
    skeleton: Skeleton
    inputs: Inputs
    """The data on which the KL is measured."""
    options: EvaluationOptions
    device: torch.device
    tokenizer: Any
    """The transformers tokenizer, or None for a model that writes no text."""
    is_language_model: bool
    """True for a causal language model that has a tokenizer and can generate. Only such a model can run scripts."""
    answers_inputs: bool
    """True if the model writes text in response to the images or sounds of `inputs`."""
    whole_model: WholeModelCost
    wants_builtin_prompts: bool
    long_context: int | None = None
    """The context length at which the user will run the model, if they have said so."""

    @property
    def chat_form(self) -> ChatForm:
        """The tokenizer with its chat template, which renders chats and encodes text."""
        return ChatForm(self.tokenizer)

    def can_run(self, scripts: Sequence[Script]) -> bool:
        """True if the scripts fit in the model's context and vocabulary."""
        positions = self.skeleton.max_positions
        lengths_fit = not positions or all(len(script.ids) <= positions for script in scripts)
        return lengths_fit and all(max(script.ids) < self.skeleton.vocabulary for script in scripts)


class Outputs(NamedTuple):
    """The predictions and generated text of one model, float or quantized, for one evaluation check."""

    predictions: list[list[Prediction]]
    """For each of the check's scripts, the model's prediction at each watched position."""
    generated: Any
    """The result of the check's `generate` for this model, or None if it was not called."""
    divergences: Sequence[list[float]] = ()
    """For each of the check's scripts, a quantized model's KL from the float one at each compared position."""


class EvalCheck:
    """One way to compare a quantized model with its float source. Override only what the check needs.

    The constructor declares the inputs. The evaluator runs both models on them, and `score` turns the outputs into
    report keys. The static methods then read those keys alone, so they work on a stored report too.
    """

    public_keys: ClassVar[tuple[str, ...]] = ()
    """The keys from `score` that reach the output folder's report, page and card. They must hold no user's text."""

    generated_type: ClassVar[Any] = None
    """The type that `generate` returns, if pydantic can serialize it. The float model's result is then cached."""

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.scripts: list[Script] = []
        """Token sequences to run with teacher forcing. All checks share one pass, with one block in memory."""
        self.generates = False
        """Set to True to have `generate` called, which loads each model whole."""
        self.notes: list[str] = []
        """Notes for the user on how their data was read. They are not published."""
        self.left_out: str | None = None
        """A sentence for the plan on why the check will not run, if the user would expect it to."""

    @property
    def identity(self) -> object:
        """The check's inputs as JSON-serializable data. If they change, a finished result is evaluated again."""
        return self.scripts

    @property
    def generation_identity(self) -> object:
        """All that `generate` depends on besides the model and its tokenizer, as JSON-serializable data."""
        return self.identity

    def generate(self, model: Any) -> Any:
        """Runs a whole transformers model, first the float one and then each quantized one."""

    def score(self, expected: Outputs, found: Outputs) -> dict[str, Any]:
        """Returns JSON-serializable keys for the report's `evaluation`, from the float and the quantized outputs."""
        return {}

    def illustrate(self, evaluation: Evaluation, model: Any) -> None:
        """May add an example to the scored evaluation, if another check has had the whole quantized model loaded."""

    def coverage(self, evaluation: Evaluation) -> dict[str, bool]:
        """Maps each ability that applies to this model, such as "tool calls", to whether it was really checked."""
        return {}

    @staticmethod
    def findings(evaluation: Evaluation) -> Iterable[Finding]:
        """Grades the check's results. Read a new key with `getattr(evaluation, key, None)`, since it may be absent."""
        return ()

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        """Returns the check's lines for the terminal, the HTML report and the model card, by their labels."""
        return {}
