"""The prompts that the float and the quantized model both answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qtool.common.errors import InputError, first_line
from qtool.inputs.rows import is_plain_text, read_rows
from qtool.model.stream import Batch

LIMIT_PROMPTS = 256
_QUESTIONS = (
    "What is the capital of France? Answer in one word.",
    "Why is the sky blue? Answer in one sentence.",
    "Write a Python function that adds two numbers.",
    "Say hello in Spanish.",
)
_OPENINGS = (
    "The capital of France is",
    "The sky looks blue because",
    "def add(a, b):",
    "When the rain stopped, the children",
)
"""For a model with no chat template."""


def builtin_prompts(tokenizer: Any) -> list[str]:
    return list(_QUESTIONS if tokenizer.chat_template else _OPENINGS)


def read_prompts(file: Path) -> list[str]:
    """A line of a .txt file each, or a row of any other kind of data file."""
    rows = read_rows(file, "prompts", ("prompt", "text")).rows
    if chat := next((row for row in rows if not isinstance(row.content, str)), None):
        raise InputError(f"{chat.place} is a list, and a prompt is one string. Give the user's message alone.")
    texts = [str(row.content) for row in rows]
    lines = texts[0].split("\n") if texts and is_plain_text(file) else texts
    prompts = [line.strip().encode(errors="replace").decode() for line in lines if line.strip()]
    if not 1 <= len(prompts) <= LIMIT_PROMPTS:
        raise InputError(f"{file} holds {len(prompts)} prompts. Give from 1 to {LIMIT_PROMPTS}, one on each line.")
    return prompts


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """Through the chat template, if there is one."""
    if not tokenizer.chat_template:
        return tokenizer(prompt, verbose=False).input_ids
    try:
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        ).input_ids
    except Exception as error:  # a template is the model's own program, and raises what it likes
        raise InputError(f"The chat template fails on a prompt ({first_line(error)[:120]}). Mend it.") from error


def left_padded(prompts: Sequence[list[int]], device: torch.device | None = None) -> Batch:
    longest = max(map(len, prompts))
    ids = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
