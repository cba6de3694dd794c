"""Teacher forcing: records a model's predictions along written replies, with one block in memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from qtool.common.devices import return_freed_memory
from qtool.inputs.chat_form import ChatForm
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import MICRO_BATCH_TOKENS, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.sizes import Memory, Sizes
from qtool.model.structure.skeleton import Skeleton


class Script(NamedTuple):
    """A written token sequence that a model reads with teacher forcing."""

    ids: list[int]
    watched: list[tuple[int, int]]
    """Pairs of a position and a token id, at which the model's prediction from `ids[:position]` is recorded."""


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


@torch.no_grad()
def teacher_forced(
    skeleton: Skeleton,
    weights: Weights,
    scripts: Sequence[Script],
    device: torch.device,
    new_store: Callable[[], ActivationStore],
) -> list[list[Prediction]]:
    if not scripts:
        return []
    return_freed_memory()
    groups = _of_like_length(scripts)
    batches = []
    places = []
    for group in groups:
        length = len(scripts[group[0]].ids)
        # No token sees a later one, so padding on the right needs no mask.
        batches.append(torch.tensor([(scripts[index].ids * length)[:length] for index in group]))
        watched = ((row, place) for row, index in enumerate(group) for place, _ in scripts[index].watched)
        places.append([row * length + place - 1 for row, place in watched])
    store = new_store()
    stream = Stream.start(skeleton.runnable(device, torch.float32), weights, batches, store)
    chunks = stream.run_to_the_end("Checking replies").logits(places=places)
    rows = (row for logits in chunks for row in logits.float().softmax(-1).nan_to_num_(0).cpu())
    seen: list[list[Prediction]] = [[] for _ in scripts]
    for index in (index for group in groups for index in group):
        for (_, token), probabilities in zip(scripts[index].watched, rows, strict=False):
            choice = int(probabilities.argmax())
            seen[index].append(Prediction(choice, choice == token, float(probabilities[token])))
    store.clear()
    return seen


def teacher_forcing_memory(sizes: Sizes) -> Memory:
    return Memory(sizes.stored_block_bytes + 4 * sizes.block_weights + sizes.running_bytes, sizes.stream_bytes)


def _of_like_length(scripts: Sequence[Script]) -> list[list[int]]:
    """Groups the scripts' indices into micro-batches of similar length, each with its longest first."""
    groups: list[list[int]] = []
    for index in sorted(range(len(scripts)), key=lambda index: -len(scripts[index].ids)):
        if groups and (len(groups[-1]) + 1) * len(scripts[groups[-1][0]].ids) <= MICRO_BATCH_TOKENS:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
