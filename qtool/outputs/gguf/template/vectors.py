"""Finds a model's norms, biases and other small tensors among a template's, by their values."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.rows import TensorMatch
from qtool.outputs.gguf.tensor_mapping import NEGATED_EXP, PLUS_ONE, TensorMapping, ValueChange, parse_name
from qtool.storage.checkpoint import DTYPES


def match_bias(template: GgufModel, values: Tensor, of_weight: TensorMatch) -> TensorMatch | None:
    """Finds a bias in the template, assuming that its entries are arranged like the rows of its layer's weight."""
    weight = of_weight.mapping
    pieces = []
    for piece in weight.pieces:
        name = f"{piece.name.removesuffix('.weight')}.bias"
        stored = template.tensors.get(name)
        if not stored or math.prod(stored.shape) != math.prod(piece.tensor_shape[:-1]) or piece.is_transposed:
            return None
        pieces.append(piece._replace(name=name, tensor_shape=stored.shape))
    mapping = TensorMapping(weight.block, weight.role, ".bias", (weight.rows,), row_order=weight.row_order)
    mapping = replace(mapping, stated_pieces=tuple(pieces), float_dtype=DTYPES[template.tensors[pieces[0].name].kind])
    is_match = "+" not in template.kind(mapping) and _holds(template.floats(mapping), values, None)
    return TensorMatch(mapping, of_weight.is_certain) if is_match else None


def match_vector(
    template: GgufModel, names: Sequence[str], values: Tensor, change: ValueChange | None, likely_name: str | None
) -> TensorMatch | None:
    """Finds the template's tensor that has these values after the `change`. Only an SSM tensor may be reordered."""
    fitting = [name for name in names if math.prod(template.tensors[name].shape) == values.numel()]
    fitting.sort(key=lambda name: name != likely_name)
    held = {name: template.whole_tensor(name).reshape(values.shape) for name in fitting}
    orders: dict[str, Tensor | None] = {name: None for name in fitting if _holds(held[name], values, change)}
    if not orders and values.dim():
        guesses = {
            name: _order(held[name], values, change) for name in fitting if parse_name(name)[1].startswith("ssm_")
        }
        orders = {name: order for name, order in guesses.items() if _holds(held[name], values[order], change)}
    if not orders:
        return None
    name, order = next(iter(orders.items()))
    stored = template.tensors[name]
    mapping = TensorMapping(*parse_name(name), tuple(values.shape), row_order=order, change=change, stays_float=True)
    has_equal_rows = order is not None and len(values.unique(dim=0)) < len(values)
    is_certain = (len(orders) == 1 or name == likely_name) and not has_equal_rows
    return TensorMatch(replace(mapping, file_shape=stored.shape, float_dtype=DTYPES[stored.kind]), is_certain)


def converters_change(model: Any, key: str) -> ValueChange | None:
    """Returns what llama.cpp's converter must do to this tensor, for llama.cpp to compute what the model does."""
    owner, _, leaf = key.rpartition(".")
    if leaf == "A_log":
        return NEGATED_EXP
    module = model.get_submodule(owner)
    return PLUS_ONE if leaf == "weight" and "Norm" in type(module).__name__ and _adds_one(module) else None


def _adds_one(norm: torch.nn.Module) -> bool:
    """True if a norm multiplies by (1 + weight), as Gemma's does. llama.cpp's norms multiply by the weight."""
    zeros = {name: torch.zeros(parameter.shape) for name, parameter in norm.named_parameters()}
    inputs = torch.arange(norm.weight.numel(), dtype=torch.float32).view(1, 1, *norm.weight.shape)  # type: ignore
    for arguments in ((inputs,), (inputs, inputs)):  # a gated norm takes a second input
        with suppress(TypeError, RuntimeError, AttributeError):
            return bool(torch.func.functional_call(norm, zeros, arguments).any())
    return False


def _holds(held: Tensor, values: Tensor, change: ValueChange | None) -> bool:
    if change is None:
        return torch.equal(held, values.to(held.dtype))
    # A converter computes in fp32, or in fp16 for a source that has it, and then rounds to the file's type.
    computed_in = torch.half if values.dtype == torch.half else torch.float
    coarsest = max(torch.finfo(each).eps for each in (held.dtype, computed_in))
    return torch.allclose(held.float(), change.apply(values.float()), rtol=4 * coarsest, atol=1e-7)


def _order(held: Tensor, values: Tensor, change: ValueChange | None) -> Tensor:
    """Returns the row of `values` that each row of `held` would be, if both had the same rows."""
    expected = change.apply(values.float()) if change else values.to(held.dtype)
    rows = torch.stack([held.double(), expected.double()]).reshape(2, len(held), -1)
    held_ranks, expected_ranks = (rows @ torch.linspace(1, math.pi, rows.shape[2]).double()).argsort(dim=1, stable=True)
    return expected_ranks[held_ranks.argsort()]
