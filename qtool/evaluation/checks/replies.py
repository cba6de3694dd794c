"""Compares both models' greedy replies to prompts, images or sounds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch

from qtool.common.errors import InputError, first_line, raise_if_out_of_memory
from qtool.common.progress import tracked
from qtool.evaluation import replies
from qtool.evaluation.check import CheckContext, EvalCheck, Finding, Outputs
from qtool.evaluation.checks.divergence import KL
from qtool.evaluation.float_cache import batch_identity
from qtool.inputs.batches import Inputs
from qtool.inputs.prompts import builtin_prompts, prompt_ids, read_prompts
from qtool.inputs.shapes import Chat
from qtool.model.streaming.stream import Batch
from qtool.model.streaming.whole import whole_bytes
from qtool.schema.report import Evaluation, Fault

_THINKING_TOKENS = 1024
"""The longest reply of a model that thinks, if the user asked for replies or a GPU writes them."""
_MAX_WEIGHTS_FOR_UNASKED_REPLIES = 10**9
_STARTING_TOKENS = 8  # tokens that tell a speech model's decoder its language and task


class Replies(NamedTuple):
    """One model's generated replies, or why it could not generate."""

    to_inputs: Sequence[replies.Generated] = ()
    to_prompts: Sequence[replies.Generated] = ()
    failure: str | None = None


class ReplyCheck(EvalCheck):
    public_keys = ("reply_faults", "word_error")
    generated_type = Replies

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._prompts: list[tuple[str, list[int]]] = []
        self.left_out = self._reason_to_leave_out()
        if context.options.prompts:
            prompts = read_prompts(context.options.prompts, context.options.text_column, self.notes)
            self._prompts = self._encoded(prompts)
        elif self._takes_builtin_prompts and not self.left_out:
            try:
                self._prompts = self._encoded(builtin_prompts(context.tokenizer))
            except InputError as error:
                self.left_out = str(error)
        self.generates = not self.left_out and (bool(self._prompts) or context.answers_inputs)

    @property
    def identity(self) -> object:
        return self._prompts

    @property
    def generation_identity(self) -> object:
        context = self.context
        answered = context.inputs.batches if context.answers_inputs else ()
        return self._prompts, self._prompt_limit, [(batch_identity(each), self._limit_for(each)) for each in answered]

    def generate(self, model: Any) -> Replies:
        context = self.context
        to_inputs = []
        try:
            for batch in tracked("Replying", context.inputs.batches) if context.answers_inputs else ():
                to_inputs += replies.answer(model, context.tokenizer, batch, self._limit_for(batch))
            prompts = [ids for _, ids in self._prompts]
            return Replies(to_inputs, replies.answer_prompts(model, context.tokenizer, prompts, self._prompt_limit))
        except Exception as error:  # each architecture has its own code for generating
            raise_if_out_of_memory(error)
            return Replies(failure=f"transformers cannot generate with this model ({first_line(error)[:160]}).")

    def score(self, expected: Outputs, found: Outputs) -> dict[str, Any]:
        if not self.generates:
            return {"replies_left_out": self.left_out}
        before = expected.generated
        after = found.generated
        if failure := before.failure or after.failure:
            return {"replies_left_out": failure}
        labels = [*(self.context.inputs.labels if before.to_inputs else ()), *(text for text, _ in self._prompts)]
        both = zip(labels, before.to_inputs + before.to_prompts, after.to_inputs + after.to_prompts, strict=True)
        pairs = [replies.side_by_side(*each, self.context.chat_form) for each in both]
        counts = Counter(fault for reply in pairs for fault in reply.faults)
        transcribes = before.to_inputs and not self.context.skeleton.continues_text
        return {
            "replies": pairs,
            "reply_faults": {fault: counts[fault] for fault in get_args(Fault)},
            "word_error": replies.word_error(pairs) if transcribes else None,
        }

    def coverage(self, evaluation: Evaluation) -> dict[str, bool]:
        return {"generated replies": bool(evaluation.replies)} if evaluation.measure == "next token" else {}

    @staticmethod
    def findings(evaluation: Evaluation) -> Iterator[Finding]:
        faulty = sum(bool(reply.faults) for reply in evaluation.replies)
        count = len(evaluation.replies)
        if faulty > max(2, count / 2) and (evaluation.kl or 0) > KL.lossless:
            yield Finding("degraded", f"{faulty} of {count} replies loop, are empty, never stop or never answer")

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        if not evaluation.replies:
            return {"Replies": f"left out. {evaluation.replies_left_out}"} if evaluation.replies_left_out else {}
        counts = ", ".join(f"{fault} {count}" for fault, count in evaluation.reply_faults.items() if count) or "none"
        return {"Replies": f"{len(evaluation.replies)} compared. Faults that the float model does not have: {counts}"}

    @property
    def _prompt_limit(self) -> int:
        context = self.context
        has_time = context.options.prompts or context.device.type == "cuda"
        is_long = self._prompts and context.chat_form.thought and has_time
        longest = max((len(ids) for _, ids in self._prompts), default=0)
        wanted = _THINKING_TOKENS if is_long else replies.REPLY_TOKENS
        cost = context.whole_model
        if not (has_time or (cost.holds_floats and cost.dtype == torch.float32)):
            wanted //= 2  # each token reads all the weights of a large model, which is slow on a CPU
        return replies.generation_room(context.skeleton.max_positions, longest, wanted)

    @property
    def _takes_builtin_prompts(self) -> bool:
        context = self.context
        return context.is_language_model and context.wants_builtin_prompts and not context.answers_inputs

    def _reason_to_leave_out(self) -> str | None:
        context = self.context
        cost = context.whole_model
        if context.tokenizer is None:
            return "The model has no tokenizer to turn its outputs into text." if context.answers_inputs else None
        if cost.nbytes > cost.available:
            return f"Replies need {cost}, and this machine has no room for that."
        if context.options.prompts or cost.holds_floats or not self._takes_builtin_prompts:
            return None
        if cost.nbytes > cost.at_no_cost or context.device.type == "cuda":
            return f"Replies need {cost}. Pass --prompts to generate them anyway."
        if whole_bytes(context.skeleton, torch.uint8) > _MAX_WEIGHTS_FOR_UNASKED_REPLIES:
            return "A model of this size replies slowly without a GPU. Pass --prompts to generate replies anyway."
        return None

    def _encoded(self, prompts: Sequence[str | Chat]) -> list[tuple[str, list[int]]]:
        encoded = [(str(prompt), prompt_ids(self.context.tokenizer, prompt)) for prompt in prompts]
        longest = max(len(ids) for _, ids in encoded)
        positions = self.context.skeleton.max_positions
        if replies.generation_room(positions, longest, 1) < 1:
            raise InputError(f"A prompt is {longest} tokens, and the model takes {positions}. Shorten it.")
        return encoded

    def _limit_for(self, batch: Batch) -> int:
        skeleton = self.context.skeleton
        if skeleton.continues_text:
            return replies.generation_room(skeleton.max_positions, batch["input_ids"].shape[1], replies.REPLY_TOKENS)
        positions = getattr(skeleton.model.config, "max_target_positions", None)
        return replies.generation_room(positions, _STARTING_TOKENS, replies.TRANSCRIPT_TOKENS)


def with_float_replies(context: CheckContext, answers: Replies) -> Inputs:
    """Returns the evaluation data followed by the float model's replies to it, so that the KL is measured on those."""
    inputs = context.inputs
    if not answers.to_inputs:
        return inputs
    pairs = [(batch, torch.tensor([each.ids])) for batch, each in zip(inputs.batches, answers.to_inputs, strict=True)]
    if context.skeleton.continues_text:
        firsts = [batch["input_ids"].shape[1] - 1 for batch in inputs.batches]
        return replace(inputs, batches=[_continued(batch, ids) for batch, ids in pairs], scored_from=firsts)
    if "decoder_input_ids" in inputs.batches[0]:
        return replace(inputs, batches=[batch | {"decoder_input_ids": ids[:, :-1]} for batch, ids in pairs])
    return inputs


def _continued(batch: Batch, reply: torch.Tensor) -> Batch:
    """Appends a reply to a batch, as plain and visible text in every tensor that has a value for each token."""
    added = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}
    by_token = {name: part for name, part in batch.items() if part.shape == batch["input_ids"].shape}
    appended = {name: added.get(name, torch.zeros_like(reply)).to(part.dtype) for name, part in by_token.items()}
    return batch | {name: torch.cat([batch[name], more], 1) for name, more in appended.items()}
