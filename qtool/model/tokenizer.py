"""Loads a model's tokenizer."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, first_line
from qtool.storage.checkpoint import read_json


class CannotFeed(InputError):
    """Raised when data cannot be turned into a model's inputs, as when its folder lacks a tokenizer."""


def load_tokenizer(folder: Path, config: Any, *, trusted: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    advice = "Add the model's tokenizer files, or use a data-free --method, such as int4, with --no-eval."
    lacks_packages = not all(map(find_spec, ("sentencepiece", "google")))
    if lacks_packages and not (folder / "tokenizer.json").exists() and any(folder.glob("*.model")):
        raise CannotFeed(f"{folder} has a SentencePiece tokenizer. Run `pip install sentencepiece protobuf`.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)
        if _differs_from_its_file(tokenizer, folder):
            tokenizer = TokenizersBackend.from_pretrained(folder)
    except Exception as error:  # each tokenizer fails in its own way
        raise CannotFeed(f"No usable tokenizer in {folder} ({first_line(error)[:120]}). {advice}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # what transformers builds from no files at all
        raise CannotFeed(f"No tokenizer in {folder}. {advice}")
    return tokenizer


def _differs_from_its_file(tokenizer: Any, folder: Path) -> bool:
    """True if AutoTokenizer's choice is unusable: mistral_common lacks methods, and Llama's breaks byte-level BPE."""
    kind = type(tokenizer).__name__
    if kind == "MistralCommonBackend":
        return True
    if kind != "LlamaTokenizer" or not (folder / "tokenizer.json").exists():
        return False
    return '"ByteLevel"' in json.dumps(read_json(folder / "tokenizer.json").get("pre_tokenizer"))
