"""A model's own tokenizer."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, first_line


class CannotFeed(InputError):
    """The model's folder lacks what would turn any data into inputs."""


def load_tokenizer(folder: Path, config: Any, *, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    advice = "Add the model's tokenizer files, or use a data-free --method with --no-eval."
    lacks_packages = not all(map(find_spec, ("sentencepiece", "google")))
    if lacks_packages and not (folder / "tokenizer.json").exists() and any(folder.glob("*.model")):
        raise CannotFeed(
            f"The tokenizer in {folder} is a SentencePiece model. Run `pip install sentencepiece protobuf`."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)
    except Exception as error:  # each tokenizer fails in its own way
        raise CannotFeed(f"No usable tokenizer in {folder} ({first_line(error)[:120]}). {advice}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # what transformers builds from no files at all
        raise CannotFeed(f"No tokenizer in {folder}. {advice}")
    return tokenizer
