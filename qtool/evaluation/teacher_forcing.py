"""Teacher forcing: records a model's predictions along written replies, with one block in memory."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.evaluation.products import SharedPrefixes
from qtool.evaluation.scores import token_kl
from qtool.inputs.chat_form import ChatForm
from qtool.model.block import Block
from qtool.model.streaming.stream import MICRO_BATCH_TOKENS, Batch, Stream

_KL_OF_NAN = 100.0
"""Stands for a KL that is not finite, and is graded as broken."""


class Script(NamedTuple):
    """A written token sequence that a model reads with teacher forcing."""

    ids: list[int]
    watched: list[tuple[int, int]]
    """Pairs of a position and a token id, at which the model's prediction from `ids[:position]` is recorded."""
    compared: Sequence[int] = ()
    """The positions at which the KL between the float and the quantized model is recorded."""


class Prediction(NamedTuple):
    """A model's prediction at one watched position of a teacher-forced sequence."""

    first_choice: int
    is_first: bool
    """True if the watched token is the most likely one. Greedy decoding gives a reply exactly if all its tokens are."""
    probability: float
    """The probability that the model gives the watched token."""


def continued(form: ChatForm, start: str, rest: str) -> list[int]:
    """Returns the tokens of `rest` as they follow `start`. Encoded alone, a text may get a leading space."""
    before = form.encode(start)
    whole = form.encode(start + rest)
    return whole[len(before) :] if whole[: len(before)] == before else form.encode(rest)


class ScriptBatches:
    """Scripts as micro-batches for a stream. Those that start alike share a batch, which computes that start once."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        self._scripts = scripts
        self._groups = _by_prefix(scripts)
        self.batches: list[Batch] = []
        self.prefixes: list[SharedPrefixes | None] = []
        self._places = []
        self._compared = []
        for group in self._groups:
            rows = [scripts[index].ids for index in group]
            length = max(map(len, rows))
            # No token sees a later one, so padding on the right needs no mask.
            self.batches.append({"input_ids": torch.tensor([(ids * length)[:length] for ids in rows])})
            self.prefixes.append(SharedPrefixes.of(rows) if len(rows) > 1 else None)
            watched = ((row, place) for row, index in enumerate(group) for place, _ in scripts[index].watched)
            self._places.append([row * length + place - 1 for row, place in watched])
            compared = ((row, place) for row, index in enumerate(group) for place in scripts[index].compared)
            self._compared.append([row * length + place - 1 for row, place in compared])

    def predictions(self, stream: Stream, head: Block) -> list[list[Prediction]]:
        """Returns each script's predictions, from a stream that ends with these batches and has passed all blocks."""
        chunks = self._logits(stream, head, self._places)
        rows = (row for logits in chunks for row in logits.float().softmax(-1).nan_to_num_(0).cpu())
        seen: list[list[Prediction]] = [[] for _ in self._scripts]
        for index in (index for group in self._groups for index in group):
            for (_, token), probabilities in zip(self._scripts[index].watched, rows, strict=False):
                choice = int(probabilities.argmax())
                seen[index].append(Prediction(choice, choice == token, float(probabilities[token])))
        return seen

    def divergences(self, streams: Sequence[Stream], heads: Sequence[Block]) -> list[list[float]]:
        """Returns each script's KL at its compared positions, given the float stream and head and then the others."""
        sides = (self._logits(stream, head, self._compared) for stream, head in zip(streams, heads, strict=True))
        chunks = (token_kl(p.float().log_softmax(-1), q.float().log_softmax(-1)) for p, q in zip(*sides, strict=True))
        values = (value for chunk in chunks for value in chunk.nan_to_num_(_KL_OF_NAN, _KL_OF_NAN).tolist())
        found = {index: list(islice(values, len(self._scripts[index].compared))) for index in chain(*self._groups)}
        return [found[index] for index in range(len(self._scripts))]

    def _logits(self, stream: Stream, head: Block, places: list[list[int]]) -> Iterator[Tensor]:
        first = len(stream.batches) - len(self.batches)
        wanted = {batch: own for batch, own in enumerate(places, first) if own}
        return stream.logits(places=wanted, head=head) if wanted else iter(())


def _by_prefix(scripts: Sequence[Script]) -> list[list[int]]:
    """Groups the scripts' indices into micro-batches, in lexicographic order."""
    groups: list[list[int]] = []
    for index in sorted(range(len(scripts)), key=lambda index: scripts[index].ids):
        joined = [*groups[-1], index] if groups else []
        if joined and len(joined) * max(len(scripts[each].ids) for each in joined) <= MICRO_BATCH_TOKENS:
            groups[-1] = joined
        else:
            groups.append([index])
    return groups
