"""All that an evaluation puts to the two models, gathered and checked before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qtool.common.devices import device_bytes, machine_bytes
from qtool.common.errors import InputError, MachineError
from qtool.evaluation import replies
from qtool.evaluation.evaluate import scoring_bytes
from qtool.evaluation.tasks import Tasks
from qtool.evaluation.teacher_forcing import Script
from qtool.evaluation.thinking import ThinkingTest
from qtool.evaluation.tool_calls import ToolTest
from qtool.inputs.batches import Inputs
from qtool.inputs.chat_form import ChatForm
from qtool.inputs.prompts import builtin_prompts, prompt_ids, read_prompts
from qtool.inputs.shapes import Chat
from qtool.model.pooling import SentencePooling, is_embedder
from qtool.model.streaming.whole import whole_bytes, whole_dtype
from qtool.model.structure.sizes import Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.model.text_interface import stop_tokens
from qtool.model.tokenizer import CannotFeed, load_tokenizer
from qtool.schema.options import EvaluationOptions

THINKING_TOKENS = 1024
"""The limit on a reply of a model that thinks, where replies were asked for or a GPU writes them."""
_MOST_WEIGHTS_FOR_UNASKED_REPLIES = 10**9
"""Where neither model is held as floats, both read or decode every weight for every token."""


class Prompt(NamedTuple):
    text: str
    ids: list[int]


@dataclass(frozen=True)
class EvalSuite:
    inputs: Inputs
    tokenizer: Any = None
    prompts: list[Prompt] = field(default_factory=list)
    answers_inputs: bool = False
    """Whether the replies are to the images or sounds of `inputs`."""
    tasks: Tasks | None = None
    replies_left_out: str | None = None
    notes: list[str] = field(default_factory=list)
    """On how the user's prompts were read."""
    tool_test: ToolTest | None = None
    thinking_test: ThinkingTest | None = None
    reply_tokens: int = 0
    holds_floats: bool = False
    """Whether each model replies from all its weights as floats. Otherwise the quantized one stays packed, and the
    float one reads a block at a time."""
    replying_bytes: int = 0

    @property
    def has_replies(self) -> bool:
        return bool(self.prompts or self.answers_inputs or self.tasks)

    @property
    def scripts(self) -> list[Script]:
        return [script for test in (self.tool_test, self.thinking_test) if test for script in test.scripts]


def plan_suite(
    folder: Path,
    skeleton: Skeleton,
    inputs: Inputs,
    options: EvaluationOptions,
    device: torch.device,
    packed_bytes: int,
    *,
    unasked: bool = True,
) -> EvalSuite:
    """`folder` has the tokenizer. With `unasked`, a language model gets the built-in prompts if the user gives none."""
    chats = skeleton.continues_text and skeleton.model.can_generate() and not is_embedder(folder)
    if not chats:
        SentencePooling(folder)  # so that a fault in its files shows now
        if options.prompts or options.tasks:
            kind = type(skeleton.model).__name__
            raise InputError(f"--prompts and --tasks are for language models, and this is a {kind}. Use --eval.")
    writes_text = skeleton.model.can_generate() or type(skeleton.model).__name__.endswith("ForCTC")
    answers_inputs = bool(inputs.labels) and writes_text
    if not (chats or answers_inputs):
        return EvalSuite(inputs)
    try:
        tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
    except CannotFeed:
        if options.prompts or options.tasks:
            raise
        return EvalSuite(inputs, replies_left_out="The model has no tokenizer to turn its outputs into text.")
    form = ChatForm(tokenizer)
    suite = EvalSuite(inputs, tokenizer)
    if chats:
        stops = {*stop_tokens(folder), tokenizer.eos_token_id} - {None}
        tool_test = _if_it_fits(ToolTest.of(form, stops), skeleton)
        thinking_test = _if_it_fits(ThinkingTest.of(form), skeleton)
        thinks_at_length = form.thought and (options.prompts or device.type == "cuda")
        reply_tokens = THINKING_TOKENS if thinks_at_length else replies.REPLY_TOKENS
        suite = replace(suite, tool_test=tool_test, thinking_test=thinking_test, reply_tokens=reply_tokens)
    return _with_replies(suite, skeleton, options, device, packed_bytes, answers_inputs=answers_inputs, unasked=unasked)


def _with_replies(
    suite: EvalSuite,
    skeleton: Skeleton,
    options: EvaluationOptions,
    device: torch.device,
    packed_bytes: int,
    *,
    answers_inputs: bool,
    unasked: bool,
) -> EvalSuite:
    dtype = whole_dtype(device)
    room = _room(device)
    # On a CPU, unasked replies take no more memory than the scoring does anyway, so the peak is the same at any depth.
    at_no_cost = room if device.type == "cuda" else min(room, scoring_bytes(Sizes.of(skeleton, torch.bfloat16)))
    as_floats = whole_bytes(skeleton, dtype)
    holds_floats = bool(options.tasks) or answers_inputs or as_floats <= at_no_cost
    outer = skeleton.holding({skeleton.stored[key] for key in skeleton.outer_keys})
    needed = as_floats if holds_floats else packed_bytes + whole_bytes(outer, dtype) // 2
    cost = f"the whole model in memory, {needed / 1e9:.1f} GB"
    if needed > room and (options.tasks or options.prompts):
        flag = "--tasks" if options.tasks else "--prompts"
        raise MachineError(
            f"{flag} needs {cost}, and {room / 1e9:.1f} GB can be had. Drop it, or use a larger machine."
        )
    if needed > room:
        return replace(suite, replies_left_out=f"Replies need {cost}, and this machine has no room for that.")
    tasks = Tasks.of(options.tasks, options.task_samples) if options.tasks else None
    ready = replace(suite, answers_inputs=answers_inputs, tasks=tasks, holds_floats=holds_floats, replying_bytes=needed)
    if options.prompts:
        notes: list[str] = []
        prompts = _encoded(suite.tokenizer, read_prompts(options.prompts, options.text_column, notes), skeleton)
        return replace(ready, prompts=prompts, notes=notes)
    if answers_inputs or not unasked:
        return ready
    if not holds_floats and (needed > at_no_cost or device.type == "cuda"):
        return replace(suite, replies_left_out=f"Replies need {cost}. Pass --prompts to have them all the same.")
    if not holds_floats and as_floats > _MOST_WEIGHTS_FOR_UNASKED_REPLIES * dtype.itemsize:
        slow = "A model of this size replies slowly without a GPU."
        return replace(suite, replies_left_out=f"{slow} Pass --prompts to have replies all the same.")
    try:
        return replace(ready, prompts=_encoded(suite.tokenizer, builtin_prompts(suite.tokenizer), skeleton))
    except InputError as error:
        return replace(ready, replies_left_out=str(error))


def _if_it_fits(test: Any, skeleton: Skeleton) -> Any:
    """A test whose scripts are longer than the model's context, or hold tokens that it lacks, is left out."""
    scripts = [script.ids for script in test.scripts] if test else [[0]]
    is_too_long = skeleton.max_positions and max(map(len, scripts)) > skeleton.max_positions
    return None if is_too_long or max(map(max, scripts)) >= skeleton.vocabulary else test


def _encoded(tokenizer: Any, prompts: Sequence[str | Chat], skeleton: Skeleton) -> list[Prompt]:
    encoded = [Prompt(str(prompt), prompt_ids(tokenizer, prompt)) for prompt in prompts]
    longest = max(len(prompt.ids) for prompt in encoded)
    if replies.generation_room(skeleton.max_positions, longest, 1) < 1:
        raise InputError(f"A prompt is {longest} tokens, and the model takes {skeleton.max_positions}. Shorten it.")
    return encoded


def _room(device: torch.device) -> float:
    """Half of what there is: the rest is for activations and the cache."""
    return (device_bytes(device) or machine_bytes()) / 2


def check_text_only(inputs: Inputs) -> None:
    """For a model that was written without its towers."""
    if any("pixel_values" in batch for batch in inputs.batches):
        raise InputError(
            "This format is graded on text alone: its vision tower is float, or left out. Give --eval text."
        )
