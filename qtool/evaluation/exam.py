"""All that an evaluation puts to the two models, gathered and checked before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qtool.common.devices import device_bytes, machine_bytes
from qtool.common.errors import InputError, MachineError
from qtool.evaluation import replies
from qtool.evaluation.tasks import Tasks
from qtool.inputs.batches import Inputs
from qtool.inputs.prompts import builtin_prompts, prompt_ids, read_prompts
from qtool.inputs.shapes import Chat
from qtool.model.pooling import Pooling, is_embedder
from qtool.model.streaming.whole import whole_bytes, whole_dtype
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed, load_tokenizer
from qtool.schema.options import EvaluationOptions

UNASKED_BYTES = 2 * 10**9
"""A whole model is held for the built-in prompts only up to this size, or where a GPU has room."""


class Prompt(NamedTuple):
    text: str
    ids: list[int]


@dataclass(frozen=True)
class Exam:
    inputs: Inputs
    tokenizer: Any = None
    prompts: list[Prompt] = field(default_factory=list)
    answers_inputs: bool = False
    """Whether the replies are to the images or sounds of `inputs`."""
    tasks: Tasks | None = None
    replies_left_out: str | None = None
    notes: list[str] = field(default_factory=list)
    """On how the user's prompts were read."""

    @property
    def needs_whole_models(self) -> bool:
        return bool(self.prompts or self.answers_inputs or self.tasks)


def plan_exam(
    folder: Path,
    skeleton: Skeleton,
    inputs: Inputs,
    options: EvaluationOptions,
    device: torch.device,
    *,
    unasked: bool = True,
) -> Exam:
    """`folder` has the tokenizer. With `unasked`, a language model gets the built-in prompts if the user gives none."""
    chats = skeleton.continues_text and skeleton.model.can_generate() and not is_embedder(folder)
    if not chats:
        Pooling(folder)  # so that a fault in its files shows now
        if options.prompts or options.tasks:
            kind = type(skeleton.model).__name__
            raise InputError(f"--prompts and --tasks are for language models, and this is a {kind}. Use --eval.")
    writes_text = skeleton.model.can_generate() or type(skeleton.model).__name__.endswith("ForCTC")
    answers_inputs = bool(inputs.labels) and writes_text
    if not (chats or answers_inputs):
        return Exam(inputs)
    try:
        tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
    except CannotFeed:
        if options.prompts or options.tasks:
            raise
        return Exam(inputs, replies_left_out="The model has no tokenizer to turn its outputs into text.")

    needed, room = whole_bytes(skeleton, whole_dtype(device)), _room(device)
    cost = f"the whole model in memory, {needed / 1e9:.1f} GB"
    if needed > room and (options.tasks or options.prompts):
        flag = "--tasks" if options.tasks else "--prompts"
        raise MachineError(
            f"{flag} needs {cost}, and {room / 1e9:.1f} GB can be had. Drop it, or use a larger machine."
        )
    if needed > room:
        return Exam(inputs, replies_left_out=f"Replies need {cost}, and this machine has no room for that.")
    tasks = Tasks.of(options.tasks, options.task_samples) if options.tasks else None
    if options.prompts:
        notes: list[str] = []
        prompts = _encoded(tokenizer, read_prompts(options.prompts, options.text_column, notes), skeleton)
        return Exam(inputs, tokenizer, prompts, answers_inputs, tasks, notes=notes)
    if answers_inputs or not unasked:
        return Exam(inputs, tokenizer, [], answers_inputs, tasks)
    if needed > UNASKED_BYTES and device.type != "cuda" and not tasks:
        return Exam(inputs, replies_left_out=f"Replies need {cost}. Pass --prompts to have them all the same.")
    try:
        return Exam(inputs, tokenizer, _encoded(tokenizer, builtin_prompts(tokenizer), skeleton), tasks=tasks)
    except InputError as error:
        return Exam(inputs, tokenizer, tasks=tasks, replies_left_out=str(error))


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
        raise InputError("A GGUF file holds the language model alone, so it cannot see images. Give --eval text.")
