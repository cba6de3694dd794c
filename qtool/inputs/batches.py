"""Holds tokenized or preprocessed batches, with a record of where they came from."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from qtool.model.streaming.stream import MICRO_BATCH_TOKENS, PROBE_TOKENS, Batch, first_sample, micro_batches

Purpose = Literal["calibration", "evaluation"]

_FLOATS_PER_POSITION = 256
"""The approximate number of floats in one image patch or audio frame."""
_OVERLAP_NGRAM = 16
_SHOWN_TOKENS = 80


@dataclass(frozen=True)
class Inputs:
    batches: list[Batch]
    """The model's inputs. No batch is padded: all its samples have the same length."""
    description: str
    origin: str | None
    """The file, folder or dataset that the data came from, or None for built-in data."""
    tokens: int = 0
    """The number of tokens in the whole text from which the samples were drawn."""
    rows: int | None = None
    """The number of rows in the data file, or of files in the folder."""
    notes: list[str] = field(default_factory=list)
    decode: Callable[[list[int]], str] | None = field(default=None, compare=False)
    """Turns token ids back into text. None for images and audio."""
    labels: list[str] = field(default_factory=list)
    """The report's label for each batch, where the model answers an image or an audio clip."""
    scored_from: list[int] | None = None
    """The position of the first token that is scored in each sample. None scores all tokens."""
    lacking: str | None = None
    """The data that the user should pass, such as "a folder of images", if these inputs are only a stand-in."""
    domains: list[str] = field(default_factory=list)
    """The domain, such as "code", of each window of the built-in text."""
    general_windows: int = 0
    """The number of windows of built-in text that were mixed into the user's data."""

    @property
    def ids(self) -> Tensor:
        """Returns the token ids of all text-only batches, as [windows, length]."""
        return torch.cat([batch["input_ids"] for batch in self.batches if len(batch) == 1])

    def with_ids(self, ids: Tensor) -> "Inputs":
        """Returns a copy whose text windows are replaced by `ids`. Other batches, such as images, stay."""
        others = [batch for batch in self.batches if len(batch) > 1]
        return replace(self, batches=[*others, *({"input_ids": part} for part in micro_batches(ids))])

    def in_batches_of(self, tokens: int) -> "Inputs":
        """Returns the same windows in larger micro-batches. Data with images or with several lengths stays as it is."""
        is_plain_text = all(list(batch) == ["input_ids"] for batch in self.batches)
        if tokens <= MICRO_BATCH_TOKENS or not is_plain_text or len({part.shape[1] for part in self._main}) > 1:
            return self
        return replace(self, batches=[{"input_ids": part} for part in micro_batches(self.ids, tokens)])

    @property
    def count(self) -> int:
        return sum(map(len, self._main))

    @property
    def length(self) -> int:
        return max(part.shape[-1] for part in self._main)

    @property
    def positions(self) -> list[int]:
        """Returns the approximate number of sequence positions (tokens, patches or frames) in each batch."""
        return [part.numel() // (_FLOATS_PER_POSITION if part.is_floating_point() else 1) for part in self._main]

    @property
    def probe(self) -> Batch:
        """Returns one short sample, used to trace a block and to test that blocks can run one at a time."""
        longest = max(self.batches, key=lambda batch: next(iter(batch.values())).shape[-1])
        if "input_ids" in longest and "attention_mask" not in longest:
            return {key: part[:1, :PROBE_TOKENS] for key, part in longest.items()}
        return first_sample(longest)

    @property
    def first_sample(self) -> str | None:
        """Returns the start of the first sample as text, special tokens included."""
        return self.decode(self._main[0][0, :_SHOWN_TOKENS].tolist()) if self.decode else None

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(torch.Size([self.count, self.length])).encode())
        for part in (part for batch in self.batches for part in batch.values()):
            digest.update(part.numpy().tobytes())
        return digest.hexdigest()

    def share_within(self, other: "Inputs") -> float:
        """Returns the share of this data that is also in `other`, by token n-grams or whole images and clips."""
        known = set(other._pieces())
        own = list(self._pieces())
        return sum(piece in known for piece in own) / len(own)

    @property
    def _main(self) -> list[Tensor]:
        return [next(iter(batch.values())) for batch in self.batches]

    def _pieces(self) -> Iterator[int]:
        for sample in (sample for part in self._main for sample in part):
            is_one_piece = sample.is_floating_point() or len(sample) < _OVERLAP_NGRAM
            runs = sample[None] if is_one_piece else sample.unfold(0, _OVERLAP_NGRAM, 1)
            yield from (hash(run.tobytes()) for run in runs.numpy())
