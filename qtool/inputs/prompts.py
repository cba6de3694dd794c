"""Loads and tokenizes the prompts that the float and the quantized model both answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qtool.common.errors import InputError, abridged, first_line
from qtool.inputs.chat_form import ChatForm, TemplateError, encodable, rendered
from qtool.inputs.columns import columns_note
from qtool.inputs.rows import SAMPLE_CHARACTERS, is_plain_text, read_records
from qtool.inputs.shapes import Chat, Reading, column_name
from qtool.model.streaming.stream import Batch

LIMIT_PROMPTS = 256
_CHAT_MODEL_PROMPTS = (
    "What is the capital of France? Answer in one word.",
    "Why is the sky blue? Answer in one sentence.",
    "Write a Python function that adds two numbers.",
    "Say hello in Spanish.",
)
_BASE_MODEL_PROMPTS = (
    "The capital of France is",
    "The sky looks blue because",
    "def add(a, b):",
    "When the rain stopped, the children",
)
BUILTIN_PROMPTS = (*_CHAT_MODEL_PROMPTS, *_BASE_MODEL_PROMPTS)


def builtin_prompts(tokenizer: Any) -> list[str]:
    return list(_CHAT_MODEL_PROMPTS if tokenizer.chat_template else _BASE_MODEL_PROMPTS)


def read_prompts(file: Path, column: str | None, notes: list[str]) -> list[str | Chat]:
    """Reads one prompt from each line of a .txt file, or each row of other data. A chat loses its last reply."""
    found, _ = read_records(file, "prompts", (), SAMPLE_CHARACTERS, notes, strict=False)
    readings = [_as_a_prompt(reading, column) for _, reading in found]
    contents = [content for reading in readings for content in reading.contents]
    if is_plain_text(file):
        contents = [line for content in contents for line in str(content).split("\n")]
    prompts = [prompt for prompt in map(_up_to_the_reply, contents) if len(prompt)]
    if not prompts and (unread := dict.fromkeys(name for reading in readings for name in reading.others)):
        raise InputError(f"{file} has no 'prompt' column. It has: {abridged(unread, 20)}. Pick one with --text-column.")
    if not 1 <= len(prompts) <= LIMIT_PROMPTS:
        raise InputError(f"{file} holds {len(prompts)} prompts. Give from 1 to {LIMIT_PROMPTS}, one on each line.")
    notes += columns_note("prompts'", readings, ())
    return prompts


def _as_a_prompt(reading: Reading, column: str | None) -> Reading:
    """Picks a row's prompt: the column that the user named, else a `prompt` beside a `text`, else the whole row."""
    preferred = [column_name(column)] if column else []
    preferred += ["prompt"] if reading.columns == ["text"] else []
    if (name := next((name for name in preferred if name in reading.others), None)) is None:
        return reading
    return Reading(reading.others[name], [name], {other: [] for other in (*reading.columns, *reading.others)})


def _up_to_the_reply(content: str | Chat) -> str | Chat:
    if isinstance(content, str):
        return encodable(content.strip())
    messages = [message | {"content": encodable(message["content"].strip())} for message in content.messages]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Chat(messages, content.tools)


def prompt_ids(tokenizer: Any, prompt: str | Chat) -> list[int]:
    """Tokenizes a prompt, through the chat template if the model has one."""
    if not tokenizer.chat_template:
        return tokenizer(str(prompt), verbose=False).input_ids
    chat = prompt if isinstance(prompt, Chat) else Chat([{"role": "user", "content": prompt}])
    try:
        return ChatForm(tokenizer).encode(rendered(tokenizer, chat, add_generation_prompt=True))
    except TemplateError as error:
        raise InputError(f"The chat template fails on a prompt ({first_line(error)[:120]}). Fix the prompt.") from error


def left_padded(prompts: Sequence[list[int]], device: torch.device | None = None) -> Batch:
    longest = max(map(len, prompts))
    ids = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
