"""Finds a model's matrices among a template's tensors, by the values of their rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.tensor_mapping import Piece, TensorMapping, parts_of
from qtool.storage.checkpoint import DTYPES

_VALUES_AT_ONCE = 1 << 24
_SMALLEST_GROUP = 32


def row_hashes(rows: Tensor) -> Tensor:
    """One int64 for each row, from its bytes."""
    content = rows.contiguous().view(torch.uint8)
    words = (torch.nn.functional.pad(content, (0, spare)) if (spare := -content.shape[1] % 8) else content).view(
        torch.int64
    )
    factors = _odd_numbers(words.shape[1])
    # A product's low bits ignore the high bits of a word, so those are folded down first.
    bands = words.split(max(1, _VALUES_AT_ONCE // 16 // words.shape[1]))
    return torch.cat([(band >> 32).bitwise_xor_(band).mul_(factors).sum(1) for band in bands])


@cache
def _odd_numbers(count: int) -> Tensor:
    return torch.randint(1 << 62, (count,), generator=torch.Generator().manual_seed(0)) * 2 + 1


@dataclass(eq=False)
class _Target:
    """One of the template's tensors, as rows."""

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
    """One of the model's."""

    blank: TensorMapping
    """With its shape."""
    read: Callable[[], Tensor]
    """As [rows, columns]."""
    likely_name: str | None
    """It only decides between tensors of equal values."""
    is_table: bool = False
    """A converter may cut or pad an embedding or a head, to the size of the tokenizer's vocabulary."""
    is_tied: bool = False


class Found(NamedTuple):
    place: TensorMapping
    is_certain: bool
    """False where equal values left a choice. The file is then right only as long as the values stay equal."""


class _RowRun(NamedTuple):
    target: _Target
    start: int
    rows: Tensor
    """The matrix's row at each place of the run."""


def match_matrices(template: GgufModel, names: Sequence[str], matrices: Mapping[str, Matrix]) -> dict[str, Found]:
    """Among the template's tensors of these `names`. Each of those is accounted for whole, or not at all."""
    targets = [_target(template, name) for name in names if len(template.tensors[name].shape) > 1]
    found = _matched(targets, matrices)
    if left := {key: matrix for key, matrix in matrices.items() if key not in found}:
        unused = [target for target in targets if target.is_free.all()]
        found |= _matched([*unused, *(_transposed(template, target) for target in unused)], left)
    taken = {name for each in found.values() for name in each.place.names}
    for key, matrix in matrices.items():
        unused = [target for target in targets if target.name not in taken]
        if key not in found and (place := _with_other_columns(template, unused, matrix)):
            found[key] = Found(place, is_certain=True)
            taken = taken | set(place.names)
    return _whole_tensors_only(found, targets, matrices)


def _target(template: GgufModel, name: str) -> _Target:
    stored = template.tensors[name]
    columns = stored.shape[-1]
    dtype = DTYPES[stored.kind]
    count = math.prod(stored.shape[:-1])
    step = max(1, _VALUES_AT_ONCE // columns)
    bands = (template.rows(name, columns, start, min(step, count - start))[1] for start in range(0, count, step))
    return _Target(
        name, stored.shape, dtype, torch.cat([row_hashes(band.view(dtype).view(-1, columns)) for band in bands])
    )


def _transposed(template: GgufModel, target: _Target) -> _Target:
    hashes = row_hashes(template.whole_tensor(target.name).mT.flatten(0, -2))
    return _Target(target.name, target.shape, target.dtype, hashes, is_transposed=True)


def _matched(targets: Sequence[_Target], matrices: Mapping[str, Matrix]) -> dict[str, Found]:
    found = {}
    by_first_rows = _index_of_slots(targets, {matrix.blank.rows for matrix in matrices.values()})
    for key, matrix in matrices.items():
        fitting = [target for target in targets if target.columns == matrix.blank.columns and target.is_free.any()]
        fitting.sort(key=lambda target: target.name != matrix.likely_name)
        rows = matrix.read() if fitting else None
        for dtype in dict.fromkeys(target.dtype for target in fitting):
            assert rows is not None
            hashes = row_hashes(rows.to(dtype))
            alike = [target for target in fitting if target.dtype == dtype]
            runs, is_certain = _as_it_is(hashes, alike, by_first_rows, matrix) or _rearranged(hashes, alike, matrix)
            if runs:
                for run in runs:
                    run.target.is_free[run.start : run.start + len(run.rows)] = False
                found[key] = Found(_place(matrix, runs), is_certain)
                break
    return found


def _index_of_slots(targets: Iterable[_Target], sizes: Iterable[int]) -> dict[int, set[tuple[_Target, int]]]:
    """Where a matrix might start, by the hash of the row there. It spares comparing each expert with a whole stack."""
    index: dict[int, set[tuple[_Target, int]]] = {}
    for size in sizes:
        for target in (target for target in targets if len(target.hashes) % size == 0):
            for slot, first in enumerate(target.hashes[::size].tolist()):
                index.setdefault(first, set()).add((target, slot * size))
    return index


def _as_it_is(
    hashes: Tensor, targets: Sequence[_Target], index: Mapping[int, set[tuple[_Target, int]]], matrix: Matrix
) -> tuple[list[_RowRun], bool] | None:
    count = len(hashes)
    rows = torch.arange(len(hashes))
    slots = [(target, start) for target, start in index.get(int(hashes[0]), ()) if target in targets]
    runs = [
        _RowRun(target, start, rows)
        for target, start in sorted(slots, key=lambda slot: (targets.index(slot[0]), slot[1]))
        if torch.equal(target.hashes[start : start + count], hashes) and target.is_free[start : start + count].all()
    ]
    if not runs:
        return None
    if matrix.is_tied:  # the template may have it twice
        return runs, True
    return runs[:1], len(runs) == 1 or (runs[0].target.name == matrix.likely_name != runs[1].target.name)


def _rearranged(hashes: Tensor, targets: Sequence[_Target], matrix: Matrix) -> tuple[list[_RowRun], bool]:
    """Its rows in another order, or spread over several tensors."""
    runs = []
    left = torch.arange(len(hashes))
    # The best first, since rows that are all zeros may be in any tensor.
    for target in sorted(targets, key=lambda target: -int(torch.isin(hashes, target.hashes).sum())):
        free = target.is_free.nonzero()[:, 0]
        in_target, in_left = _pairs(target.hashes[free], hashes[left])
        places = free[in_target]
        if len(places) and int(places[-1] - places[0]) + 1 == len(places):
            runs.append(_RowRun(target, int(places[0]), left[in_left]))
            left = left[~torch.isin(left, runs[-1].rows)]
    is_cut = matrix.is_table and len(runs) == 1 and len(runs[0].rows) == len(runs[0].target.hashes)
    if len(left) and not is_cut:
        return [], False
    return sorted(runs, key=lambda run: int(run.rows[0])), len(hashes.unique()) == len(hashes)


def _pairs(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The places in each that have equal values, in the order of `one`. Repeats are paired first with first."""
    (values, places) = one.sort(stable=True)
    (other_values, other_places) = other.sort(stable=True)
    repeat = torch.arange(len(values)) - torch.searchsorted(values, values)
    partner = torch.searchsorted(other_values, values) + repeat
    has_partner = partner < torch.searchsorted(other_values, values, right=True)
    in_one, order = places[has_partner].sort()
    return in_one, other_places[partner[has_partner]][order]


def _place(matrix: Matrix, runs: Sequence[_RowRun]) -> TensorMapping:
    count = matrix.blank.rows
    pieces = []
    first = 0
    is_repeated = sum(len(run.rows) for run in runs) > count
    for target, start, rows in runs:
        pieces.append(Piece(target.name, target.shape, start, first, len(rows), target.is_transposed))
        first += 0 if is_repeated else len(rows)
    placed = runs[0].rows if is_repeated else torch.cat([run.rows for run in runs])
    every = torch.arange(count)
    order = torch.cat([placed, every[~torch.isin(every, placed)]])
    block, role, suffix = parts_of(pieces[0].name)
    return replace(
        matrix.blank,
        block=block,
        role=role,
        suffix=suffix,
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
            place = _place(matrix, [_RowRun(target, 0, torch.arange(matrix.blank.rows))])
            return replace(place, column_order=order, stays_float=not in_groups)
    return None


def _whole_tensors_only(
    found: dict[str, Found], targets: Sequence[_Target], matrices: Mapping[str, Matrix]
) -> dict[str, Found]:
    """A tensor has one type, so none can be part the source's and part the template's. Only a table may be padded."""
    tables = {name for key, each in found.items() if matrices[key].is_table for name in each.place.names}
    while True:
        pieces = [piece for each in found.values() for piece in each.place.pieces]
        covered = {target.name: torch.zeros_like(target.is_free) for target in targets}
        for piece in pieces:
            covered[piece.name][
                slice(None) if piece.is_transposed else slice(piece.start, piece.start + piece.rows)
            ] = True
        others = {target.name: target.hashes[~covered[target.name]] for target in targets}
        partial = {name for name, hashes in others.items() if (hashes.any() if name in tables else len(hashes))}
        partial |= {
            p.name for p in pieces if p.is_transposed and p.rows * p.tensor_shape[-2] < math.prod(p.tensor_shape)
        }
        if not (dropped := [key for key, each in found.items() if partial.intersection(each.place.names)]):
            return found
        found = {key: each for key, each in found.items() if key not in dropped}
