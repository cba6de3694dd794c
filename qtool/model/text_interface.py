"""Reads a folder's tokenizer behaviour, chat template and stop tokens, as values that can be compared."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, first_line
from qtool.model.tokenizer import load_tokenizer
from qtool.storage.checkpoint import read_json
from qtool.storage.model_config import ModelConfig
from qtool.storage.sentence_stages import SENTENCE_MODULES_FILE
from qtool.storage.side_files import GENERATION_FILE, is_read_by_loaders, is_settings_file

_PROBE = "It's 1234567 o'CLOCK:  na\u00efve\ttabs\n\n\n \u65e5\u672c\u8a9e \U0001f642 camelCase a/b. The cat sat. "
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CHAT = [
    {"role": "user", "content": "Hi?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Bye"},
]


def text_interface(folder: Path, config: Any, *, trusted: bool) -> dict[str, Any]:
    """Returns a folder's tokenizer, chat template and stop tokens for comparison, keyed by user-facing labels."""
    tokenizer = load_tokenizer(folder, config, trusted=trusted)
    return {
        "the tokenizer's vocabulary": tokenizer.get_vocab(),
        "the tokenizer's ids for a probe text": tokenizer(_PROBE, verbose=False).input_ids,
        "the tokenizer's special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id),
        "the chat template": _rendered(tokenizer),
        "the stop tokens": set(map(str, stop_tokens(folder))),
    }


def _rendered(tokenizer: Any) -> object:
    """Returns a chat template's source and whether it renders. One test chat would miss branches such as tools."""
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.chat_template, bool(tokenizer.apply_chat_template(_CHAT, tokenize=False))
    except Exception as error:  # a template is the model's own program, and raises what it likes
        return tokenizer.chat_template, first_line(error)


def check_settings_files(folder: Path, files: Iterable[str]) -> None:
    """Rejects damaged JSON settings files, which would be copied into the result and fail only when it is loaded."""
    from transformers import GenerationConfig

    for file in files:
        is_read = is_settings_file(file) or is_read_by_loaders(file)
        if is_read and file.endswith(".json") and file != SENTENCE_MODULES_FILE:
            settings = read_json(folder / file)
            try:
                if file == GENERATION_FILE:
                    GenerationConfig.from_dict(settings)
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(f"transformers refuses {folder / file} ({first_line(error)}). Fix it.") from error


def generation_settings(folder: Path) -> dict[str, Any]:
    """Returns the stop tokens and the sampling defaults, which an older model keeps in its config."""
    config = ModelConfig.read(folder)
    if (folder / GENERATION_FILE).exists():
        stated = read_json(folder / GENERATION_FILE)
    else:
        stated = {key: config.get(key) for key in _SAMPLING_KEYS}
    return stated if stated.get("eos_token_id") is not None else stated | {"eos_token_id": config.get("eos_token_id")}


def stop_tokens(folder: Path) -> list[int]:
    stated = generation_settings(folder)["eos_token_id"]
    return [token for token in (stated if isinstance(stated, list) else [stated]) if isinstance(token, int)]
