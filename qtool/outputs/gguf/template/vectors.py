"""Finds a model's norms, biases and other small tensors among a template's, by their values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qtool.outputs.gguf.place import NEGATED_EXP, PLUS_ONE, Place, parts_of
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.rows import Found, values_of
from qtool.storage.checkpoint import DTYPES


def match_bias(template: GgufModel, values: Tensor, of_weight: Found) -> Found | None:
    """Where the rows of its layer's weight went."""
    weight, pieces = of_weight.place, []
    for piece in weight.pieces:
        stored = template.tensors.get(name := f"{piece.name.removesuffix('.weight')}.bias")
        if not stored or math.prod(stored.shape) != math.prod(piece.tensor_shape[:-1]) or piece.is_transposed:
            return None
        pieces.append(piece._replace(name=name, tensor_shape=stored.shape))
    place = Place(weight.block, weight.role, ".bias", (weight.rows,), row_order=weight.row_order)
    place = replace(place, stated_pieces=tuple(pieces), float_dtype=DTYPES[template.tensors[pieces[0].name].kind])
    held = template.floats(place)
    is_one_type = "+" not in template.kind(place)
    return Found(place, of_weight.is_certain) if is_one_type and _agree(held, values, values.dtype) else None


def match_vector(template: GgufModel, names: Sequence[str], values: Tensor, likely_name: str | None) -> Found | None:
    """As it is, or with one of the changes that converters make."""
    fitting = [name for name in names if math.prod(template.tensors[name].shape) == values.numel()]
    fitting.sort(key=lambda name: name != likely_name)
    held = {name: values_of(template, name).flatten() for name in fitting}
    changed = {change: (change.forth(values.float()) if change else values) for change in (None, PLUS_ONE, NEGATED_EXP)}
    found = [
        (name, change)
        for name in fitting
        for change, expected in changed.items()
        if _agree(held[name], expected.flatten(), values.dtype)
    ]
    if not found:
        return None
    name, change = found[0]
    stored = template.tensors[name]
    place = Place(*parts_of(name), tuple(values.shape), change=change, file_shape=stored.shape)
    is_certain = len(found) == 1 or name == likely_name != found[1][0]
    return Found(replace(place, stays_float=True, float_dtype=DTYPES[stored.kind]), is_certain)


def _agree(held: Tensor, expected: Tensor, source_dtype: torch.dtype) -> bool:
    """A converter computes in fp32, or in fp16 for a source that has it, and then rounds to the file's type."""
    coarsest = max(
        torch.finfo(each).eps for each in (held.dtype, torch.half if source_dtype == torch.half else torch.float)
    )
    return torch.allclose(held.float(), expected.float(), rtol=4 * coarsest, atol=1e-7)


def is_made_from(held: Tensor, values: Tensor) -> bool:
    """Whether a converter may have made a tensor from these values, by moving them about or by a plain function.

    Weights that were trained further are near the old ones, and no function of them.
    """
    rounded, held = values.flatten().to(held.dtype).float().sort().values, held.flatten().float().sort().values
    if torch.equal(rounded, held):
        return True
    plain = values.flatten().float().sort().values
    scale = float(held.norm() / plain.norm())
    guesses = [plain + 1, (-plain.exp()).flip(0), torch.nn.functional.softplus(plain)]
    guesses += [plain * scale] if abs(scale - 1) > 0.02 else []
    return any(torch.allclose(held, guess, rtol=2**-7, atol=1e-6) for guess in guesses)
