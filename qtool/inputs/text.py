"""Tokenizes text into fixed-length windows for a causal LM, or into separate passages for any other model."""

import math
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from qtool.common.errors import InputError
from qtool.inputs.batches import Inputs, Purpose
from qtool.inputs.builtin import SHARES, SHARES_BESIDE_OWN_DATA, builtin_text, mixed_windows
from qtool.inputs.chat_form import ChatForm, Renderer
from qtool.inputs.rows import SAMPLE_CHARACTERS, is_data_set, is_plain_text, read_rows
from qtool.model.pooling import is_embedder
from qtool.model.streaming.stream import micro_batches
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import load_tokenizer
from qtool.numeric.sampling import evenly

DEFAULT_LENGTH = 512
DEFAULT_WINDOWS = {"calibration": 64, "evaluation": 32}
DEFAULT_PASSAGES = {"calibration": 1024, "evaluation": 512}
_PASSAGE_BATCH_TOKENS = 512
_USUAL_PASSAGE_TOKENS = 128
_MOST_CHARACTERS_A_TOKEN = 8


class Tokenizer:
    """Turns text data into a model's input batches, within its context length and vocabulary."""

    def __init__(self, folder: Path, skeleton: Skeleton, column: str | None = None) -> None:
        self._tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
        self.encode = ChatForm(self._tokenizer).encode
        self._skeleton = skeleton
        self._column = column
        self._writes_text = skeleton.continues_text and not is_embedder(folder)

    def windows(self, purpose: Purpose, file: Path | None, count: int | None, length: int | None) -> Inputs:
        """Returns `count` windows of `length` tokens spread over the text, or fewer and shorter if it is short."""
        wanted_count = count or DEFAULT_WINDOWS[purpose]
        wanted_length, notes = self._length(length, None)
        if file is None:
            return self._builtin_windows(purpose, wanted_count, wanted_length, notes)
        texts, has_chats = self._texts(purpose, file, wanted_count * wanted_length, notes)
        packed = not is_plain_text(file)
        ending = [self._tokenizer.eos_token_id] if packed and self._tokenizer.eos_token_id is not None else []
        ids = [token for text in texts for token in (*self.encode(text), *ending)]
        name = _name(purpose, file)
        if len(ids) < 2:
            raise InputError(f"{name} holds {len(ids)} tokens. Give a file with some text in it.")
        opening = [] if has_chats else added_bos(self._tokenizer)  # a chat has its own, from its template
        self._checked([ids + opening])
        own_length = min(wanted_length - len(opening), len(ids))
        whole = torch.tensor(ids[: len(ids) // own_length * own_length]).view(-1, own_length)
        whole = torch.cat([whole.new_tensor(opening).expand(len(whole), -1), whole], 1)
        length = whole.shape[1]
        count = min(wanted_count, len(whole))
        if (count, length) != (wanted_count, wanted_length):
            wanted = f"{wanted_count} of {wanted_length}"
            notes.append(f"{name} holds {len(ids):,} tokens: {count} windows of {length}, not {wanted}.")
        chosen = torch.arange(count) * (len(whole) // count)
        batches = [{"input_ids": part} for part in micro_batches(whole[chosen])]
        description = f"{count} windows of {length} tokens from {file}"
        joined = len(texts) if packed else None
        return Inputs(batches, description, origin_name(file), len(ids), joined, notes, self._tokenizer.decode)

    def with_general_text(self, own: Inputs, share: float) -> Inputs:
        """Returns the user's data plus `share` windows of the built-in text for each of its own."""
        count = math.ceil(share * own.count)
        opening = added_bos(self._tokenizer)
        found, _ = mixed_windows(self._tokenizer, "calibration", SHARES_BESIDE_OWN_DATA, count, own.length, opening)
        if not found:
            return own
        blended = own.with_ids(torch.cat([own.ids, torch.tensor(self._checked([ids for _, ids in found]))]))
        description = f"{own.description}, and {len(found)} from the built-in text"
        return replace(blended, description=description, general_windows=len(found))

    def _builtin_windows(self, purpose: Purpose, count: int, length: int, notes: list[str]) -> Inputs:
        opening = added_bos(self._tokenizer)
        found, tokens = mixed_windows(self._tokenizer, purpose, SHARES[purpose], count, length, opening)
        if not found:
            return self._builtin_windows(purpose, count, length // 2, notes)
        if len(found) < count:
            notes.append(f"{_name(purpose, None)} gives {len(found)} windows of {length} tokens, not {count}.")
        windows = torch.tensor(self._checked([ids for _, ids in found]))
        batches = [{"input_ids": part} for part in micro_batches(windows)]
        description = f"{len(found)} windows of {length} tokens from the built-in text"
        domains = [kind for kind, _ in found]
        return Inputs(batches, description, None, tokens, None, notes, self._tokenizer.decode, domains=domains)

    def passages(self, purpose: Purpose, file: Path | None, count: int | None, length: int | None) -> Inputs:
        """Tokenizes each row, or each line of a .txt file, as a sample with special tokens, split at `length`."""
        wanted = count or DEFAULT_PASSAGES[purpose]
        length, notes = self._length(length, self._tokenizer.model_max_length)
        texts, _ = self._texts(purpose, file, wanted * _USUAL_PASSAGE_TOKENS, notes)
        if file is None:
            texts = [part for part in re.split(r"(?<=[.?!])\s+|\n", texts[0]) if len(part.split()) > 3]
        elif texts and is_plain_text(file):
            texts = [line for line in texts[0].splitlines() if line.strip()]
        if not texts:
            raise InputError(f"{_name(purpose, file)} holds 0 tokens. Give a file with some text in it.")
        chosen = evenly(texts, wanted)
        encoded = self._tokenizer(chosen, truncation=True, max_length=length, return_overflowing_tokens=True)
        taken = sorted(self._checked(evenly([ids for ids in encoded.input_ids if ids], wanted)), key=len)
        if len(taken) < wanted:
            notes.append(f"{_name(purpose, file)} holds {len(taken):,} passages, not {wanted:,}.")
        # Without a padding token, a decoder's classifier refuses a batch of more than one.
        takes_batches = getattr(self._skeleton.model.config.get_text_config(), "pad_token_id", 0) is not None
        is_classifier = "Classification" in type(self._skeleton.model).__name__
        batch_tokens = _PASSAGE_BATCH_TOKENS if takes_batches or not is_classifier else 1
        alike = (torch.tensor(list(group)).split(max(1, batch_tokens // size)) for size, group in groupby(taken, len))
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for parts in alike for ids in parts]
        description = f"{len(taken)} passages from {file or 'the built-in text'}"
        tokens = sum(map(len, taken))
        return Inputs(batches, description, origin_name(file), tokens, len(texts), notes, self._tokenizer.decode)

    def _texts(self, purpose: Purpose, file: Path | None, tokens: int, notes: list[str]) -> tuple[list[str], bool]:
        """Returns enough texts for `tokens` tokens, and whether any is a templated chat. Adds to `notes`."""
        if file is None:
            return [builtin_text(purpose)], False
        wanted = max(SAMPLE_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * tokens)
        columns = [self._column] if self._column else []
        found = read_rows(file, purpose, columns, wanted, strict=self._writes_text)
        renderer = Renderer(self._tokenizer)
        texts = [renderer.text(row) for row in found.rows]
        notes += [*found.notes, *renderer.notes]
        has_chats = any(not isinstance(row.content, str) for row in found.rows)
        return texts, has_chats and bool(self._tokenizer.chat_template)

    def _length(self, asked: int | None, most: int | None) -> tuple[int, list[str]]:
        length = min(filter(None, (asked or DEFAULT_LENGTH, self._skeleton.max_positions, most)))
        cut = asked and length < asked
        return length, [f"Windows are {length} tokens long, the most that the model takes."] if cut else []

    def _checked(self, samples: list[list[int]]) -> list[list[int]]:
        if (highest := max(map(max, samples))) >= self._skeleton.vocabulary:
            raise InputError(
                f"The tokenizer gives id {highest}, but the model has {self._skeleton.vocabulary} embeddings. "
                "Put the model's own tokenizer in its folder."
            )
        return samples


def added_bos(tokenizer: Any) -> list[int]:
    framed, bare = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (True, False))
    return [tokenizer.bos_token_id] if framed[:1] == [tokenizer.bos_token_id] != bare[:1] else []


def _name(purpose: Purpose, file: Path | None) -> str:
    return f"The {purpose} text {file}" if file else f"The built-in {purpose} text"


def origin_name(file: Path | None) -> str | None:
    return str(file if is_data_set(file) else file.resolve()) if file else None
