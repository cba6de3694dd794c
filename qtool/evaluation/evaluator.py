"""Runs a float model and quantized ones on the same inputs, and grades each of those."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import torch

from qtool.common.devices import return_freed_memory
from qtool.common.errors import first_line, raise_if_out_of_memory
from qtool.common.progress import announce, tracked
from qtool.evaluation import replies
from qtool.evaluation.coverage import coverage
from qtool.evaluation.evaluate import evaluate, streamed_like
from qtool.evaluation.grade import graded, is_settled
from qtool.evaluation.packed_model import packed_model
from qtool.evaluation.suite import EvalSuite, check_text_only
from qtool.evaluation.tasks import Answers, paired_scores
from qtool.evaluation.teacher_forcing import Seen, teacher_forced
from qtool.evaluation.tool_calls import Case
from qtool.inputs.batches import Inputs
from qtool.inputs.chat_form import ChatForm
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Batch
from qtool.model.streaming.whole import model_for_generating, whole_dtype, whole_model
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.schema.report import Evaluation, Fault

_STARTING_TOKENS = 8
"""Room for those with which a decoder is told its language and task."""
_FAILED_CALL_TOKENS = 40


@dataclass
class _Outputs:
    """What one whole model gave."""

    to_inputs: list[replies.Generated] = field(default_factory=list)
    to_prompts: list[replies.Generated] = field(default_factory=list)
    tasks: Answers = field(default_factory=dict)
    failed_call: str | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Evaluator:
    """The float model is run once, however many are compared with it. One whole model is held at a time."""

    skeleton: Skeleton
    """As `streamable` gave it."""
    weights: Weights
    folder: Path
    suite: EvalSuite
    device: torch.device
    new_store: Callable[[], ActivationStore] = ActivationStore
    _followed: dict[int, tuple[Written[Skeleton], list[list[Seen]]]] = field(default_factory=dict)
    """By each model's `id`, which holding the model keeps from being used again."""

    def judge(self, models: Sequence[Written[Skeleton]], *, calibrated: bool | None) -> list[Evaluation]:
        if any(written.outline.lacks_its_towers for written in models):
            check_text_only(self.suite.inputs)
        expected = self._float_outputs
        inputs = self._with_float_replies(expected.to_inputs) if expected.to_inputs else self.suite.inputs
        found = evaluate(self.skeleton, self.weights, models, inputs, self.folder, self.device, self.new_store)
        return [self._graded(*pair, inputs, calibrated) for pair in zip(models, found, strict=True)]

    def judge_briefly(
        self, models: Sequence[Written[Skeleton]], few: Inputs, max_kl: float | None, *, calibrated: bool
    ) -> list[Evaluation] | None:
        """On a `few` windows in place of the exam's. None unless that settles every model's grade and gate."""
        found = evaluate(self.skeleton, self.weights, models, few, self.folder, self.device, self.new_store)
        for written, evaluation in zip(models, found, strict=True):
            self._add_behaviour(written, evaluation)
        if not all(is_settled(each, max_kl) for each in found):
            return None
        return [self._graded(*pair, few, calibrated) for pair in zip(models, found, strict=True)]

    def _graded(
        self, written: Written[Skeleton], found: Evaluation, inputs: Inputs, calibrated: bool | None
    ) -> Evaluation:
        expected = self._float_outputs
        found.replies_left_out = self.suite.replies_left_out
        if found.kl is not None:
            failed = self._add_behaviour(written, found)
            self._compare(found, expected, self._generate(partial(self._quantized_model, written), failed))
        lacking = None if written.outline.lacks_its_towers else inputs.lacking
        if expected.to_inputs and not any(reply.text for reply in expected.to_inputs):
            lacking = "inputs to which the float model has an answer, such as speech,"
        elif inputs.labels and not expected.to_inputs and "decoder_input_ids" in inputs.batches[0]:
            lacking = "the same inputs, where the model can generate,"  # its decoder has read unrelated text
        is_noise = lacking is not None and not self.skeleton.continues_text
        found.checked, found.not_checked = coverage(found, self.suite, self.skeleton)
        return graded(found, lacking, is_noise=is_noise, calibrated=calibrated)

    def _add_behaviour(self, written: Written[Skeleton], found: Evaluation) -> Case | None:
        """Tool calls and thinking. It returns the request that is shown as a failure."""
        suite = self.suite
        failed = None
        if id(written) not in self._followed:
            twin = streamed_like(written, self.skeleton)
            self._followed[id(written)] = written, self._follow(twin, written.weights)
        expected = self._float_followed
        (_, seen) = self._followed[id(written)]
        requests = len(suite.tool_test.cases) if suite.tool_test else 0
        if suite.tool_test:
            found.tool_calls, failed = suite.tool_test.result(expected[:requests], seen[:requests])
        if suite.thinking_test:
            found.thinking = suite.thinking_test.result(expected[requests:], seen[requests:])
        return failed

    @cached_property
    def _float_followed(self) -> list[list[Seen]]:
        return self._follow(self.skeleton, self.weights)

    def _follow(self, skeleton: Skeleton, weights: Weights) -> list[list[Seen]]:
        return teacher_forced(skeleton, weights, self.suite.scripts, self.device, self.new_store)

    @cached_property
    def _float_outputs(self) -> _Outputs:
        return self._generate(partial(self._model_of, self.skeleton, self.weights, self.folder))

    def _model_of(self, skeleton: Skeleton, weights: Weights, folder: Path) -> AbstractContextManager[Any]:
        facts = skeleton, weights, folder, self.device, whole_dtype(self.device)
        return nullcontext(whole_model(*facts)) if self.suite.holds_floats else model_for_generating(*facts)

    def _quantized_model(self, written: Written[Skeleton]) -> AbstractContextManager[Any]:
        if self.suite.holds_floats or not written.layout.can_stay_packed:
            return self._model_of(streamed_like(written, self.skeleton), written.weights, written.checkpoint.folder)
        return_freed_memory()
        # On a CPU it keeps its own dtype, as under `qtool.load`: the integer kernels need bf16.
        dtype = None if self.device.type == "cpu" else whole_dtype(self.device)
        return nullcontext(packed_model(written, dtype).eval().to(self.device))

    def _generate(self, opened: Callable[[], AbstractContextManager[Any]], failed: Case | None = None) -> _Outputs:
        if not self.suite.has_replies:
            return _Outputs()
        with opened() as model:
            return self._replies_of(model, failed)

    def _replies_of(self, model: Any, failed: Case | None) -> _Outputs:
        suite = self.suite
        outputs = _Outputs()
        try:
            if suite.answers_inputs:
                for batch in tracked("Replying", suite.inputs.batches):
                    outputs.to_inputs += replies.answer(model, suite.tokenizer, batch, self._limit_for(batch))
            if prompts := [prompt.ids for prompt in suite.prompts]:
                limit = replies.generation_room(self.skeleton.max_positions, max(map(len, prompts)), suite.reply_tokens)
                outputs.to_prompts = replies.answer_prompts(model, suite.tokenizer, prompts, limit)
            if failed:
                limit = replies.generation_room(self.skeleton.max_positions, len(failed.prompt), _FAILED_CALL_TOKENS)
                (reply,) = replies.answer_prompts(model, suite.tokenizer, [failed.prompt], limit)
                outputs.failed_call = suite.tokenizer.decode(reply.ids[:-1] if reply.stopped else reply.ids)
        except Exception as error:  # each architecture's own code for generating; the report says that it failed
            raise_if_out_of_memory(error)
            outputs = _Outputs(failure=f"transformers cannot generate with this model ({first_line(error)[:160]}).")
        if suite.tasks:
            announce("Running the tasks.")
            outputs.tasks = suite.tasks.answers(model, suite.tokenizer)
        return outputs

    def _limit_for(self, batch: Batch) -> int:
        if self.skeleton.continues_text:
            return replies.generation_room(
                self.skeleton.max_positions, batch["input_ids"].shape[1], replies.REPLY_TOKENS
            )
        positions = getattr(self.skeleton.model.config, "max_target_positions", None)
        return replies.generation_room(positions, _STARTING_TOKENS, replies.TRANSCRIPT_TOKENS)

    def _with_float_replies(self, answers: list[replies.Generated]) -> Inputs:
        """Both models are then scored on what the float model really says, and not on the prompts."""
        inputs = self.suite.inputs
        pairs = [(batch, torch.tensor([answer.ids])) for batch, answer in zip(inputs.batches, answers, strict=True)]
        if self.skeleton.continues_text:
            firsts = [batch["input_ids"].shape[1] - 1 for batch in inputs.batches]
            return replace(inputs, batches=[_continued(batch, ids) for batch, ids in pairs], scored_from=firsts)
        if "decoder_input_ids" in inputs.batches[0]:
            return replace(inputs, batches=[batch | {"decoder_input_ids": ids[:, :-1]} for batch, ids in pairs])
        return inputs

    def _compare(self, evaluation: Evaluation, expected: _Outputs, found: _Outputs) -> None:
        evaluation.tasks = paired_scores(expected.tasks, found.tasks)
        if failure := expected.failure or found.failure:
            evaluation.replies_left_out = failure
            return
        labels = [
            *(self.suite.inputs.labels if expected.to_inputs else ()),
            *(each.text for each in self.suite.prompts),
        ]
        both = zip(labels, expected.to_inputs + expected.to_prompts, found.to_inputs + found.to_prompts, strict=True)
        evaluation.replies = [replies.side_by_side(*each, ChatForm(self.suite.tokenizer)) for each in both]
        if found.failed_call is not None and evaluation.tool_calls and evaluation.tool_calls.failure:
            evaluation.tool_calls.failure.quantized = found.failed_call
        counts = Counter(fault for reply in evaluation.replies for fault in reply.faults)
        evaluation.reply_faults = {fault: counts[fault] for fault in get_args(Fault)} if evaluation.replies else {}
        if expected.to_inputs and not self.skeleton.continues_text:
            evaluation.word_error = replies.word_error(evaluation.replies)


def _continued(batch: Batch, reply: torch.Tensor) -> Batch:
    """Whatever else the batch has for each token is that of plain, visible text."""
    added = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}
    return {
        name: torch.cat([part, added.get(name, torch.zeros_like(reply)).to(part.dtype)], 1)
        if part.shape == batch["input_ids"].shape
        else part
        for name, part in batch.items()
    }
