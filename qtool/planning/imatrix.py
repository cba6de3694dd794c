"""Translates between llama.cpp's importance matrix, which uses GGUF's tensor names, and a model's layers."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.errors import InputError, abridged
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.imatrix import ImatrixEntry, read_entries, write_entries
from qtool.outputs.gguf.tensor_mapping import Piece, TensorMapping, parse_name
from qtool.outputs.gguf.translation import described_family, translated_as
from qtool.planning.float_model import FloatModel

_SAME_INPUT = (
    ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ("token_embd", "output"),
)
"""The GGUF roles that read one input. A converter may have fused them, or have stored a tied head apart."""


class Importance(NamedTuple):
    sums: Tensor
    """The sum of x² over tokens for each input, as fp32 [columns] in the model's column order."""
    tokens: float


class _Slot(NamedTuple):
    """The matrix of a GGUF tensor that holds some or all of a layer's rows."""

    layer: str
    mapping: TensorMapping
    tensor: str
    matrix: int
    matrices: int
    """The number of matrices in the GGUF tensor, which is 1 unless it stacks experts."""


def read_imatrix(path: Path, model: FloatModel) -> dict[str, Importance]:
    """Returns the importance of each layer that an imatrix file has data for. Refuses a file of another model."""
    mappings = _mappings(model)
    entries = read_entries(path)
    slots = _slots(model, mappings)
    matched = [(slot, name) for slot in slots if (name := _entry_name(slot.tensor, entries))]
    if fault := _mismatch(entries, matched, mappings.values()):
        raise InputError(f"The imatrix {path} is of another model: {fault}. Give one that was made from this model.")
    found: dict[str, Importance] = {}
    for slot, name in matched:
        sums = entries[name].sums.view(slot.matrices, -1)[slot.matrix]
        tokens = float(entries[name].counts.expand(slot.matrices)[slot.matrix])
        # The legacy format has one count for a stack, and gives an unreached expert a mean of exactly 1, or of 0.
        if tokens and sums.any() and (sums != tokens).any():
            found.setdefault(slot.layer, Importance(slot.mapping.columns_from_file(sums[None])[0], tokens))
    if not found:
        raise InputError(f"The imatrix {path} has seen no tokens. Make it again, on more text.")
    return found


def imatrix_writer(model: FloatModel) -> Callable[[Path, Mapping[str, Importance], int, int], None]:
    """Returns a function of a path, each layer's importance, and the count and size of the chunks, that writes a file.

    Refuses a model that has no GGUF names, before anything is measured.
    """
    return partial(_write, model, _mappings(model))


def _write(
    model: FloatModel,
    mappings: Mapping[str, TensorMapping],
    path: Path,
    importance: Mapping[str, Importance],
    chunk_count: int,
    chunk_size: int,
) -> None:
    outline = model.outline
    by_weights = {outline.stored[outline.layers[name].weight_key]: each for name, each in importance.items()}
    entries: dict[str, ImatrixEntry] = {}
    for slot in _slots(model, mappings):
        if own := by_weights.get(outline.stored[outline.layers[slot.layer].weight_key]):
            if slot.tensor not in entries:
                entries[slot.tensor] = _unseen(slot.matrices, slot.mapping.columns)
            order = slot.mapping.column_order
            sums = own.sums.cpu()
            entries[slot.tensor].sums.view(slot.matrices, -1)[slot.matrix] = sums if order is None else sums[order]
            entries[slot.tensor].counts[slot.matrix] = own.tokens
    # llama-quantize's lowest types demand an entry for each tensor, and it weighs one with no tokens evenly.
    for piece in (piece for mapping in mappings.values() for piece in mapping.pieces):
        if len(piece.tensor_shape) > 2 and not _is_one_matrix(piece):
            entries[piece.name] = _unseen(math.prod(piece.tensor_shape[:-2]), piece.tensor_shape[-1])
    write_entries(path, entries, chunk_count, chunk_size)


def _unseen(matrices: int, columns: int) -> ImatrixEntry:
    return ImatrixEntry(
        torch.zeros(matrices * columns, dtype=torch.float32), torch.zeros(matrices, dtype=torch.float32)
    )


def _mappings(model: FloatModel) -> dict[str, TensorMapping]:
    """Returns the GGUF mapping of each tensor, by the model's key. Settings that llama.cpp lacks do not matter here."""
    if model.template:
        return model.template.matching.translation.mappings
    skeleton = model.outline
    cause = "An imatrix has llama.cpp's names for the layers, and qtool does not know those"
    if not isinstance(skeleton, Skeleton):
        raise InputError(f"{cause} of a bare weights file. Give the model's folder.")
    advice = "Give a float GGUF of the model with --template, or use no imatrix."
    if (family := described_family(skeleton.model, model.source.folder)) is None:
        raise InputError(f"{cause} of {type(skeleton.model).__name__}. {advice}")
    try:
        return translated_as(family, skeleton.model, held_keys(skeleton.stored)).mappings
    except InputError as error:
        raise InputError(f"{cause} of all of this model's tensors. {advice}") from error


def _slots(model: FloatModel, mappings: Mapping[str, TensorMapping]) -> list[_Slot]:
    outline = model.outline
    heads = {outline.stored[layer.weight_key] for layer in outline.layers.values() if layer.kind == "head"}
    slots = []
    for name, layer in outline.layers.items():
        has_inputs = layer.kind != "embedding" or outline.stored[layer.weight_key] in heads
        if has_inputs and (mapping := mappings.get(layer.weight_key)):
            for piece in filter(_is_one_matrix, mapping.pieces):
                matrices = math.prod(piece.tensor_shape[:-2])
                slots.append(_Slot(name, mapping, piece.name, piece.start // _matrix_rows(piece), matrices))
    return slots


def _matrix_rows(piece: Piece) -> int:
    return piece.tensor_shape[-2] if len(piece.tensor_shape) > 1 else 1


def _is_one_matrix(piece: Piece) -> bool:
    """False for a layer that llama.cpp applies transposed or head by head, as in MLA, and so to other inputs."""
    return not piece.is_transposed and piece.rows <= _matrix_rows(piece)


def _entry_name(tensor: str, entries: Mapping[str, ImatrixEntry]) -> str | None:
    """Returns the name of the entry for a GGUF tensor: its own, or else that of a fused or split form of it."""
    role = parse_name(tensor)[1]
    others: Iterable[str] = ()
    for fused, *parts in _SAME_INPUT:
        if role in (fused, *parts):
            others = parts if role == fused else [fused]
    names = (tensor, *(tensor.replace(role, other) for other in others))
    return next((name for name in names if name in entries), None)


def _mismatch(
    entries: Mapping[str, ImatrixEntry], matched: list[tuple[_Slot, str]], mappings: Iterable[TensorMapping]
) -> str | None:
    """Returns the first sign that an imatrix is of another model, or None."""
    if not matched:
        return f"it is for {abridged(entries)}, which this model lacks"
    tensors = {name for mapping in mappings for name in mapping.names}
    depth = _depth(tensors)
    if _depth(entries) != depth:
        return f"it has {_depth(entries)} blocks, and this model has {depth}"
    for name in (name for name in entries if name not in tensors):
        block, role, _ = parse_name(name)
        if role in ("ffn_down", "ffn_down_exps") and (block or 0) < depth:
            return f"its block {block} has {'experts' if role.endswith('exps') else 'a dense MLP'}, unlike this model's"
    for slot, name in matched:
        sums, counts = entries[name]
        columns = slot.mapping.columns
        if len(counts) not in (1, slot.matrices):
            return f"{name} has {len(counts)} experts, and this model has {slot.matrices}"
        if len(sums) != slot.matrices * columns:
            each = f" for each of {slot.matrices} experts" if slot.matrices > 1 else ""
            return f"{name} has {len(sums)} inputs, and this model has {columns}{each}"
    return None


def _depth(names: Iterable[str]) -> int:
    """Returns the number of blocks that GGUF tensor names reach, without the MTP layers."""
    parsed = [parse_name(name) for name in names]
    mtp = {block for block, role, _ in parsed if role.startswith("nextn.")}
    return 1 + max((block for block, _, _ in parsed if block is not None and block not in mtp), default=-1)
