"""From text files to windows of tokens."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from qtool.errors import InputError, first_line
from qtool.model.skeleton import Skeleton
from qtool.validation import read_text

CORPUS = Path(__file__).parent / "corpus"
LIMIT_BYTES = 32 << 20
DEFAULT_LENGTH = 512
DEFAULT_WINDOWS = {"calibration": 64, "evaluation": 32}

Purpose = Literal["calibration", "evaluation"]


@dataclass(frozen=True)
class Windows:
    ids: Tensor
    """[windows, length]"""
    file: Path | None
    """None for the built-in text."""
    tokens: int
    """In the whole text."""
    notes: list[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.ids.shape).encode() + self.ids.numpy().tobytes()).hexdigest()


class Tokenizer:
    """A model's tokenizer, with the limits of the model."""

    def __init__(self, folder: Path, skeleton: Skeleton) -> None:
        self._tokenizer = load_tokenizer(folder, skeleton.model.config)
        self._max_positions = skeleton.max_positions
        self._vocabulary = skeleton.vocabulary

    def windows(self, purpose: Purpose, file: Path | None, count: int | None, length: int | None) -> Windows:
        """`count` windows of `length` tokens, spread over the text; fewer and shorter where it is short."""
        ids = self._file_ids(file, purpose) if file else self._encode(builtin_text(purpose))
        name = f"The {purpose} text {file}" if file else f"The built-in {purpose} text"
        if len(ids) < 2:
            raise InputError(f"{name} holds {len(ids)} tokens. Give a file with some text in it.")
        if max(ids) >= self._vocabulary:
            raise InputError(
                f"The tokenizer gives id {max(ids)}, but the model has {self._vocabulary} embeddings. "
                "Put the model's own tokenizer in its folder."
            )
        notes = []
        wanted_count, wanted_length = count or DEFAULT_WINDOWS[purpose], length or DEFAULT_LENGTH
        if self._max_positions and wanted_length > self._max_positions:
            wanted_length = self._max_positions
            notes += [f"Windows are {wanted_length} tokens long, the most that the model takes."] if length else []
        length = min(wanted_length, len(ids))
        whole = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
        count = min(wanted_count, len(whole))
        if (count, length) != (wanted_count, wanted_length):
            notes.append(
                f"{name} holds {len(ids):,} tokens: {count} windows of {length}, not {wanted_count} of {wanted_length}."
            )
        if file is None and purpose == "calibration":
            # The built-in text is ordered by kind, and a whole-number stride would never reach its last kinds.
            chosen = torch.arange(count) * len(whole) // count
        else:
            chosen = torch.arange(count) * (len(whole) // count)
        return Windows(whole[chosen], file.resolve() if file else None, len(ids), notes)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _file_ids(self, file: Path, purpose: Purpose) -> list[int]:
        suffix = file.suffix.lower()
        if suffix not in (".txt", ".jsonl"):
            raise InputError(f"The {purpose} text {file} must be a .txt or a .jsonl file.")
        text = read_text(file, f"{purpose} text", LIMIT_BYTES)
        if suffix == ".txt":
            return self._encode(text) if text.strip() else []
        separator = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        ids = []
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip() and (row := self._row_text(line, f"{file}, line {number}")).strip():
                ids += self._encode(row) + separator
        return ids

    def _row_text(self, line: str, place: str) -> str:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place} is not JSON ({first_line(error)}). Give one object on each line.") from error
        fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {"text": row}
        if isinstance(fields.get("messages"), list):
            try:
                text = self._tokenizer.apply_chat_template(fields["messages"], tokenize=False)
            except Exception as error:  # a template is the model's own program, and raises what it likes
                raise InputError(
                    f"{place}: the chat template fails ({first_line(error)[:120]}). Use 'text'."
                ) from error
        elif "text" in fields and isinstance(fields["text"], str | None):
            text = fields["text"] or ""
        else:
            raise InputError(f"{place} needs a 'text' string or a 'messages' list. It has: {', '.join(fields)[:120]}.")
        return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair; tokenizers refuse it


def builtin_text(purpose: Purpose) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted((CORPUS / purpose).glob("*.txt")))


def load_tokenizer(folder: Path, config: Any) -> Any:
    from transformers import AutoTokenizer

    advice = "Add the model's tokenizer files, or use a data-free --method with --no-eval."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # each tokenizer fails in its own way
        raise InputError(f"No usable tokenizer in {folder} ({first_line(error)[:120]}). {advice}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # what transformers builds from no files at all
        raise InputError(f"No tokenizer in {folder}. {advice}")
    return tokenizer
