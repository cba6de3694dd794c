"""What a loader will do to text on its way into a model and out of it, as values that can be compared."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, first_line
from qtool.model.tokenizer import load_tokenizer
from qtool.storage.checkpoint import CONFIG_FILE, read_json
from qtool.storage.sentence_stages import SENTENCE_MODULES_FILE
from qtool.storage.side_files import GENERATION_FILE, is_read_by_loaders, is_settings_file

_PROBE = "It's 1234567 o'CLOCK:  na\u00efve\ttabs\n\n\n \u65e5\u672c\u8a9e \U0001f642 camelCase a/b. The cat sat. "
_CHAT = [
    {"role": "user", "content": "Hi?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Bye"},
]


def text_interface(folder: Path, config: Any, *, trusted: bool) -> dict[str, Any]:
    """By the words that name each part to a user."""
    tokenizer = load_tokenizer(folder, config, trusted=trusted)
    return {
        "the tokenizer's vocabulary": tokenizer.get_vocab(),
        "the tokenizer's ids for a probe text": tokenizer(_PROBE, verbose=False).input_ids,
        "the tokenizer's special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id),
        "the chat template": _rendered(tokenizer),
        "the stop tokens": set(map(str, stop_tokens(folder))),
    }


def _rendered(tokenizer: Any) -> object:
    """With its source too, since a template has branches, as for tools, that one chat does not reach."""
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.chat_template, bool(tokenizer.apply_chat_template(_CHAT, tokenize=False))
    except Exception as error:  # a template is the model's own program, and raises what it likes
        return tokenizer.chat_template, first_line(error)


def check_settings_files(folder: Path, files: Iterable[str]) -> None:
    """A damaged one would be copied into the result, and only show when someone loads that."""
    from transformers import GenerationConfig

    for file in files:
        is_read = is_settings_file(file) or is_read_by_loaders(file)
        if is_read and file.endswith(".json") and file != SENTENCE_MODULES_FILE:
            settings = read_json(folder / file)
            try:
                if file == GENERATION_FILE:
                    GenerationConfig.from_dict(settings)
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(f"transformers refuses {folder / file} ({first_line(error)}). Mend it.") from error


def generation_settings(folder: Path) -> dict[str, Any]:
    own = folder / GENERATION_FILE
    return read_json(own if own.exists() else folder / CONFIG_FILE)


def stop_tokens(folder: Path) -> list[Any]:
    """Those that `generate` stops at."""
    settings = generation_settings(folder)
    stated = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
    return stated if isinstance(stated, list) else [stated]
