"""Collects the MTP layers, which llama.cpp uses for speculative decoding and transformers does not load."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import product

from torch import Tensor

from qtool.outputs.gguf.extras import ExtraTensor, mtp_kind
from qtool.outputs.gguf.families.family import Family
from qtool.outputs.gguf.translation import mapping_of
from qtool.storage.checkpoint import Checkpoint

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<sides>gate_up|down)_proj")


def mtp_tensors(family: Family, source: Checkpoint, mix: str) -> dict[str, ExtraTensor]:
    extras = {}
    for name, spec in source.specs.items():
        mtp_key = family.mtp_key(name)
        for key, shape, expert, rows in _parts(mtp_key, spec.shape) if mtp_key else ():
            mapping = mapping_of(family, key, shape)
            extras[f"draft {key}"] = ExtraTensor(mapping, partial(_read, name, expert, rows), mtp_kind(mapping, mix))
    return extras


def _parts(key: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...], int | None, slice]]:
    """Yields the key, shape, expert and rows of each matrix in a stack of experts. Any other tensor is one part."""
    if not (stacked := _STACKED.fullmatch(key)):
        yield key, shape, None, slice(None)
        return
    sides = stacked["sides"].split("_")
    rows = shape[1] // len(sides)
    for expert, (index, side) in product(range(shape[0]), enumerate(sides)):
        part = f"{stacked['experts']}.{expert}.{side}_proj.weight"
        yield part, (rows, shape[2]), expert, slice(index * rows, (index + 1) * rows)


def _read(name: str, expert: int | None, rows: slice, source: Checkpoint) -> Tensor:
    return source.read(name, expert)[rows]
