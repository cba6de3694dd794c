"""Finds a model's matrices among a template's tensors, by the values of their rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.tensor_mapping import Piece, TensorMapping, parse_name, unused_names
from qtool.storage.checkpoint import DTYPES

_VALUES_AT_ONCE = 1 << 24
_SMALLEST_GROUP = 32


def row_hashes(rows: Tensor) -> Tensor:
    """Returns an int64 hash of each row's bytes."""
    content = rows.contiguous().view(torch.uint8)
    if spare := -content.shape[1] % 8:
        content = torch.nn.functional.pad(content, (0, spare))
    words = content.view(torch.int64)
    factors = _odd_numbers(words.shape[1])
    # A product's low bits ignore the high bits of a word, so those are folded down first.
    bands = words.split(max(1, _VALUES_AT_ONCE // 16 // words.shape[1]))
    return torch.cat([(band >> 32).bitwise_xor_(band).mul_(factors).sum(1) for band in bands])


@cache
def _odd_numbers(count: int) -> Tensor:
    return torch.randint(1 << 62, (count,), generator=torch.Generator().manual_seed(0)) * 2 + 1


@dataclass(eq=False)
class _Target:
    """A tensor of the template, with a hash for each row and a mask of the rows that are still unmatched."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    hashes: Tensor
    is_transposed: bool = False
    is_free: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.is_free = torch.ones(len(self.hashes), dtype=torch.bool)

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // len(self.hashes)


class Matrix(NamedTuple):
    """A weight matrix of the model that is to be found in the template."""

    blank: TensorMapping
    """A tensor mapping that has the matrix's shape, and no name or position yet."""
    read: Callable[[], Tensor]
    """Reads the matrix as [rows, columns]."""
    likely_name: str | None
    """The GGUF name that the matrix probably has. It only breaks ties between tensors of equal values."""
    is_embedding: bool = False
    """True for an embedding or an LM head, which a converter may trim or pad to the tokenizer's vocabulary."""
    is_tied: bool = False


class TensorMatch(NamedTuple):
    mapping: TensorMapping
    is_certain: bool
    """False if equal values made the match ambiguous. The file is then right only while those values stay equal."""


class _RowRun(NamedTuple):
    target: _Target
    start: int
    rows: Tensor
    """The index of the model's row at each position of a run of the template's rows."""


def match_matrices(template: GgufModel, names: Sequence[str], matrices: Mapping[str, Matrix]) -> dict[str, TensorMatch]:
    """Finds matrices among the template's tensors with these `names`. Each tensor is matched whole or not at all."""
    targets = [_target(template, name) for name in names if len(template.tensors[name].shape) > 1]
    found = _match_by_rows(targets, matrices)
    if left := {key: matrix for key, matrix in matrices.items() if key not in found}:
        unused = [target for target in targets if target.is_free.all()]
        found |= _match_by_rows([*unused, *(_transposed(template, target) for target in unused)], left)
    free = unused_names(names, (each.mapping for each in found.values()))
    for key in [key for key in matrices if key not in found]:
        if mapping := _with_other_columns(template, [each for each in targets if each.name in free], matrices[key]):
            found[key] = TensorMatch(mapping, is_certain=True)
            free = unused_names(free, [mapping])
    return _whole_tensors_only(found, targets, matrices)


def _target(template: GgufModel, name: str) -> _Target:
    stored = template.tensors[name]
    columns = stored.shape[-1]
    dtype = DTYPES[stored.kind]
    count = math.prod(stored.shape[:-1])
    step = max(1, _VALUES_AT_ONCE // columns)
    bands = (template.rows(name, columns, start, min(step, count - start))[1] for start in range(0, count, step))
    hashes = [row_hashes(band.view(dtype).view(-1, columns)) for band in bands]
    return _Target(name, stored.shape, dtype, torch.cat(hashes))


def _transposed(template: GgufModel, target: _Target) -> _Target:
    hashes = row_hashes(template.whole_tensor(target.name).mT.flatten(0, -2))
    return _Target(target.name, target.shape, target.dtype, hashes, is_transposed=True)


def _match_by_rows(targets: Sequence[_Target], matrices: Mapping[str, Matrix]) -> dict[str, TensorMatch]:
    found = {}
    starts = _index_of_slots(targets, {matrix.blank.rows for matrix in matrices.values()})
    for key, matrix in matrices.items():
        fitting = [target for target in targets if target.columns == matrix.blank.columns and target.is_free.any()]
        fitting.sort(key=lambda target: target.name != matrix.likely_name)
        rows = matrix.read() if fitting else None
        for dtype in dict.fromkeys(target.dtype for target in fitting):
            assert rows is not None
            hashes = row_hashes(rows.to(dtype))
            alike = [target for target in fitting if target.dtype == dtype]
            runs, is_certain = _find_in_order(hashes, alike, starts, matrix) or _find_reordered(hashes, alike, matrix)
            if runs:
                for run in runs:
                    run.target.is_free[run.start : run.start + len(run.rows)] = False
                found[key] = TensorMatch(_mapping(matrix, runs), is_certain)
                break
    return found


def _index_of_slots(targets: Iterable[_Target], sizes: Iterable[int]) -> dict[int, set[tuple[_Target, int]]]:
    """Indexes by hash the rows at which a matrix could start, so that no expert is compared with a whole stack."""
    index: dict[int, set[tuple[_Target, int]]] = {}
    for size in sizes:
        for target in (target for target in targets if len(target.hashes) % size == 0):
            for slot, first in enumerate(target.hashes[::size].tolist()):
                index.setdefault(first, set()).add((target, slot * size))
    return index


def _find_in_order(
    hashes: Tensor, targets: Sequence[_Target], index: Mapping[int, set[tuple[_Target, int]]], matrix: Matrix
) -> tuple[list[_RowRun], bool] | None:
    count = len(hashes)
    slots = [(target, start) for target, start in index.get(int(hashes[0]), ()) if target in targets]
    runs = [
        _RowRun(target, start, torch.arange(count))
        for target, start in sorted(slots, key=lambda slot: (targets.index(slot[0]), slot[1]))
        if torch.equal(target.hashes[start : start + count], hashes) and target.is_free[start : start + count].all()
    ]
    if not runs:
        return None
    if matrix.is_tied:  # the template may have it twice
        return runs, True
    return runs[:1], len(runs) == 1 or (runs[0].target.name == matrix.likely_name != runs[1].target.name)


def _find_reordered(hashes: Tensor, targets: Sequence[_Target], matrix: Matrix) -> tuple[list[_RowRun], bool]:
    """Finds a matrix whose rows are permuted, or spread over several tensors. Also says whether that is unambiguous."""
    runs = []
    left = torch.arange(len(hashes))
    # The best first, since rows that are all zeros may be in any tensor.
    for target in sorted(targets, key=lambda target: -int(torch.isin(hashes, target.hashes).sum())):
        free = target.is_free.nonzero()[:, 0]
        in_target, in_left = _pairs(target.hashes[free], hashes[left])
        positions = free[in_target]
        if len(positions) and int(positions[-1] - positions[0]) + 1 == len(positions):
            runs.append(_RowRun(target, int(positions[0]), left[in_left]))
            left = left[~torch.isin(left, runs[-1].rows)]
    is_cut = matrix.is_embedding and len(runs) == 1 and len(runs[0].rows) == len(runs[0].target.hashes)
    if len(left) and not is_cut:
        return [], False
    return sorted(runs, key=lambda run: int(run.rows[0])), len(hashes.unique()) == len(hashes)


def _pairs(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index pairs at which two vectors have equal values, in the order of `one`. Repeats pair in order."""
    values, positions = one.sort(stable=True)
    other_values, other_positions = other.sort(stable=True)
    repeat = torch.arange(len(values)) - torch.searchsorted(values, values)
    partner = torch.searchsorted(other_values, values) + repeat
    has_partner = partner < torch.searchsorted(other_values, values, right=True)
    in_one, order = positions[has_partner].sort()
    return in_one, other_positions[partner[has_partner]][order]


def _mapping(matrix: Matrix, runs: Sequence[_RowRun]) -> TensorMapping:
    count = matrix.blank.rows
    pieces = []
    first = 0
    is_repeated = sum(len(run.rows) for run in runs) > count
    for target, start, rows in runs:
        pieces.append(Piece(target.name, target.shape, start, first, len(rows), target.is_transposed))
        first += 0 if is_repeated else len(rows)
    matched = runs[0].rows if is_repeated else torch.cat([run.rows for run in runs])
    every = torch.arange(count)
    order = torch.cat([matched, every[~torch.isin(every, matched)]])
    return TensorMapping(
        *parse_name(pieces[0].name),
        matrix.blank.shape,
        matrix.blank.expert,
        is_conv1d=matrix.blank.is_conv1d,
        stated_pieces=tuple(pieces),
        row_order=None if torch.equal(order, every) else order,
        stays_float=any(piece.is_transposed for piece in pieces),
        float_dtype=runs[0].target.dtype,
    )


def _with_other_columns(template: GgufModel, targets: Sequence[_Target], matrix: Matrix) -> TensorMapping | None:
    for target in (each for each in targets if each.shape == (matrix.blank.rows, matrix.blank.columns)):
        own = row_hashes(matrix.read().to(target.dtype).T)
        _, order = _pairs(row_hashes(template.whole_tensor(target.name).T), own)
        if len(order) == len(own) == len(own.unique()):
            in_groups = len(order) % _SMALLEST_GROUP == 0 and bool((order.view(-1, _SMALLEST_GROUP).diff() == 1).all())
            mapping = _mapping(matrix, [_RowRun(target, 0, torch.arange(matrix.blank.rows))])
            return replace(mapping, column_order=order, stays_float=not in_groups)
    return None


def _whole_tensors_only(
    found: dict[str, TensorMatch], targets: Sequence[_Target], matrices: Mapping[str, Matrix]
) -> dict[str, TensorMatch]:
    """Drops matches that fill only part of a GGUF tensor, which has one type. Only an embedding may be zero-padded."""
    embeddings = {name for key, each in found.items() if matrices[key].is_embedding for name in each.mapping.names}
    while True:
        covered = {target.name: torch.zeros_like(target.is_free) for target in targets}
        partial = set()
        for piece in (piece for each in found.values() for piece in each.mapping.pieces):
            rows = slice(None) if piece.is_transposed else slice(piece.start, piece.start + piece.rows)
            covered[piece.name][rows] = True
            if piece.is_transposed and piece.rows * piece.tensor_shape[-2] < math.prod(piece.tensor_shape):
                partial.add(piece.name)
        others = {target.name: target.hashes[~covered[target.name]] for target in targets}
        partial |= {name for name, hashes in others.items() if (hashes.any() if name in embeddings else len(hashes))}
        if not (dropped := [key for key, each in found.items() if partial.intersection(each.mapping.names)]):
            return found
        found = {key: each for key, each in found.items() if key not in dropped}
