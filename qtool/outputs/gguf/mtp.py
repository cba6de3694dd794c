"""Layers that predict further tokens, for speculative decoding. transformers does not load them."""

import re
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from qtool.outputs.gguf.extras import Extra, draft_kind
from qtool.outputs.gguf.families.family import Family
from qtool.outputs.gguf.translation import place_of
from qtool.storage.checkpoint import Checkpoint

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<sides>gate_up|down)_proj")


def draft_tensors(family: Family, source: Checkpoint, mix: str) -> dict[str, Extra]:
    extras = {}
    for name, spec in source.specs.items():
        for key, shape, read in _matrices(name, family.draft_key(name), spec.shape):
            place = place_of(family, key, shape)
            extras[f"draft {key}"] = Extra(place, read, draft_kind(place, mix))
    return extras


def _matrices(
    name: str, key: str | None, shape: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...], partial[Tensor]]]:
    """The tensor itself, or each expert's part of a stack."""
    if key is None:
        return
    if not (stacked := _STACKED.fullmatch(key)):
        yield key, shape, partial(_read, name, None, slice(None))
        return
    sides = stacked["sides"].split("_")
    rows = shape[1] // len(sides)
    for expert in range(shape[0]):
        for index, side in enumerate(sides):
            read = partial(_read, name, expert, slice(index * rows, (index + 1) * rows))
            yield f"{stacked['experts']}.{expert}.{side}_proj.weight", (rows, shape[2]), read


def _read(name: str, expert: int | None, rows: slice, source: Checkpoint) -> Tensor:
    return source.read(name, expert)[rows]
