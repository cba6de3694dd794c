"""Inputs that are ready for a model."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from qtool.model.streaming.stream import PROBE_TOKENS, Batch, first_sample, micro_batches

Purpose = Literal["calibration", "evaluation"]

_VALUES_IN_A_POSITION = 256
"""Roughly, for a patch of an image or a frame of sound."""
_OVERLAP_NGRAM = 16
_SHOWN_TOKENS = 80


@dataclass(frozen=True)
class Inputs:
    batches: list[Batch]
    """Never padded: the samples of a batch have one length."""
    description: str
    origin: str | None
    """The file, folder or data set. None for what qtool has built in."""
    tokens: int = 0
    """In the text that they were taken from."""
    rows: int | None = None
    """Of a table, or the files of a folder."""
    notes: list[str] = field(default_factory=list)
    decode: Callable[[list[int]], str] | None = field(default=None, compare=False)
    """For inputs that are text."""
    labels: list[str] = field(default_factory=list)
    """For images or sounds that the model answers: what to call each batch in the report."""
    scored_from: list[int] | None = None
    """For each sample, the first token whose prediction counts. By default all do."""
    lacking: str | None = None
    """What the user must pass, where these inputs only stand in for the kind that the model is made for."""
    domains: list[str] = field(default_factory=list)
    """Of each window of the built-in text, such as "code"."""
    general_windows: int = 0
    """How many windows of the built-in text were blended with the user's."""

    @property
    def ids(self) -> Tensor:
        """[windows, length], of the text that was cut into windows."""
        return torch.cat([batch["input_ids"] for batch in self.batches if len(batch) == 1])

    def with_ids(self, ids: Tensor) -> "Inputs":
        """With these windows in place of its own. Other batches, such as images, stay."""
        others = [batch for batch in self.batches if len(batch) > 1]
        return replace(self, batches=[*others, *({"input_ids": part} for part in micro_batches(ids))])

    @property
    def count(self) -> int:
        return sum(map(len, self._main))

    @property
    def length(self) -> int:
        return max(part.shape[-1] for part in self._main)

    @property
    def positions(self) -> list[int]:
        """About how many vectors each batch makes in the model."""
        return [part.numel() // (_VALUES_IN_A_POSITION if part.is_floating_point() else 1) for part in self._main]

    @property
    def probe(self) -> Batch:
        """One short sample, for tracing a block and testing that it streams."""
        longest = max(self.batches, key=lambda batch: next(iter(batch.values())).shape[-1])
        if "input_ids" in longest and "attention_mask" not in longest:
            return {key: part[:1, :PROBE_TOKENS] for key, part in longest.items()}
        return first_sample(longest)

    @property
    def first_sample(self) -> str | None:
        """Its start, with its special tokens."""
        return self.decode(self._main[0][0, :_SHOWN_TOKENS].tolist()) if self.decode else None

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(torch.Size([self.count, self.length])).encode())
        for part in (part for batch in self.batches for part in batch.values()):
            digest.update(part.numpy().tobytes())
        return digest.hexdigest()

    def share_within(self, other: "Inputs") -> float:
        """How much of these inputs is also in `other`: runs of tokens, or whole images and sounds."""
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
