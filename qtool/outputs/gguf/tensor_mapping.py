"""Describes where a model's tensor is stored in a GGUF file, and how it is reordered or changed on the way."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<role>.+?)(?P<suffix>\.weight|\.bias)?")
_FLOAT_NAMES = re.compile(
    r"norm\.weight|ffn_gate_inp|position_embd|token_types|altup|laurel|per_layer_model_proj|conv1d|shortconv\.conv"
    r"|attn_rel_b|time_mix_(first|[wvag]\d|decay_w|lerp)"
)
"""Matches the tensors that stay float, because llama.cpp requires it or `llama-quantize` leaves them so."""


class ValueChange(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    invert: Callable[[Tensor], Tensor]


PLUS_ONE = ValueChange(lambda values: values + 1, lambda values: values - 1)
NEGATED_EXP = ValueChange(lambda values: -values.exp(), lambda values: (-values).log())


class Piece(NamedTuple):
    """A range of a model tensor's rows within one GGUF tensor. Each value of a vector counts as a row."""

    name: str
    tensor_shape: tuple[int, ...]
    start: int
    """The row of the GGUF tensor at which the range starts."""
    first: int
    """The row of the model's tensor at which the range starts, after the rows are put in the file's order."""
    rows: int
    is_transposed: bool = False
    """True if the file swaps the last two dimensions. The range then fills the whole GGUF tensor."""


@dataclass(frozen=True, eq=False)
class TensorMapping:
    block: int | None
    role: str
    """llama.cpp's name for the tensor without block number and suffix, such as "attn_q"."""
    suffix: str
    """The end of the GGUF tensor's name: ".weight", ".bias", or empty."""
    shape: tuple[int, ...]
    """The tensor's shape in the transformers model."""
    expert: int | None = None
    experts: int = 0
    """The number of experts that are stacked in the GGUF tensor, of which this tensor is number `expert`."""
    second_role: str | None = None
    """The GGUF role of the second half of the rows, if the file splits the tensor in two, as it does gate and up."""
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    change: ValueChange | None = None
    file_shape: tuple[int, ...] | None = None
    stated_pieces: tuple[Piece, ...] = ()
    """The explicit row ranges in the file, for a tensor whose layout the other fields cannot express."""
    is_conv1d: bool = False
    """True for GPT-2's Conv1D weights, which are [inputs, outputs] in the model and transposed in the file."""
    stays_float: bool = False
    float_dtype: torch.dtype | None = None
    """The dtype to store if the tensor is not quantized. By default a matrix keeps its own, and the rest are fp32."""

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "TensorMapping":
        """Returns the mapping of a tensor that the file stores unchanged, under this name."""
        return cls(*parse_name(name), shape)

    def name_for(self, role: str) -> str:
        return ("" if self.block is None else f"blk.{self.block}.") + role + self.suffix

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        if self.stated_pieces:
            return self.stated_pieces
        names = [self.name_for(role) for role in (self.role, self.second_role) if role]
        first, *rest = self.file_shape or self.shape or (1,)
        stack = () if self.expert is None else (self.experts,)
        shape = (*stack, first // len(names), *rest)
        rows = self.rows // len(names)
        return tuple(Piece(name, shape, (self.expert or 0) * rows, i * rows, rows) for i, name in enumerate(names))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.name for piece in self.pieces))

    @property
    def rows(self) -> int:
        return self.shape[-1 if self.is_conv1d else 0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.rows

    @cached_property
    def is_matrix(self) -> bool:
        """True if the tensor is a weight matrix that llama.cpp accepts in any quantized type."""
        is_weight = len(self.shape) == 2 and self.suffix == ".weight"
        return is_weight and not self.stays_float and not _FLOAT_NAMES.search(self.role + self.suffix)

    def rows_to_file(self, rows: Tensor) -> Tensor:
        """Puts a tensor's rows in the file's order, and returns the contents of its row ranges end to end."""
        ordered = rows if self.row_order is None else rows[self.row_order]
        parts = [_swapped(ordered[piece.first : piece.first + piece.rows], piece) for piece in self.pieces]
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])

    def rows_from_file(self, parts: Sequence[Tensor]) -> Tensor:
        """Reassembles the model's rows from the file's ranges. Omitted rows, such as unused embeddings, are zeros."""
        pairs = zip(self.pieces, parts, strict=True)
        parts = [
            (part.view(piece.tensor_shape).mT if piece.is_transposed else part).reshape(piece.rows, -1)
            for piece, part in pairs
        ]
        rows = parts[0]
        if len(rows) < self.rows:
            dtype = rows.dtype if len({part.dtype for part in parts}) == 1 else torch.float32
            rows = torch.zeros(self.rows, rows.shape[1], dtype=dtype)
            for piece, part in zip(self.pieces, parts, strict=True):
                rows[piece.first : piece.first + piece.rows] = part
        return rows if self.row_order is None else rows[self.row_order.argsort()]

    def floats_to_file(self, values: Tensor) -> Tensor:
        values = (values.T if self.is_conv1d else values).reshape(self.rows, -1)
        values = self.change.apply(values) if self.change else values
        return self.rows_to_file(values if self.column_order is None else values[:, self.column_order])

    def columns_from_file(self, values: Tensor) -> Tensor:
        return values if self.column_order is None else values[:, self.column_order.argsort()]

    def floats_from_file(self, parts: Sequence[Tensor]) -> Tensor:
        values = self.columns_from_file(self.rows_from_file(parts))
        values = self.change.invert(values) if self.change else values
        return values.T.contiguous() if self.is_conv1d else values.reshape(self.shape)


def _swapped(rows: Tensor, piece: Piece) -> Tensor:
    if not piece.is_transposed:
        return rows
    *outer, columns, inner_rows = piece.tensor_shape
    return rows.reshape(*outer, inner_rows, columns).mT


def parse_name(name: str) -> tuple[int | None, str, str]:
    """Splits a GGUF tensor's name into its block number, its role and its suffix."""
    found = _NAME.fullmatch(name)
    assert found
    return int(found["block"]) if found["block"] else None, found["role"], found["suffix"] or ""


def unused_names(names: Iterable[str], mappings: Iterable[TensorMapping]) -> list[str]:
    """Returns the names of the GGUF tensors that none of the mappings refers to."""
    used = {name for mapping in mappings for name in mapping.names}
    return [name for name in names if name not in used]


def transposed_order(count: int, outer: int, inner: int, width: int = 1) -> Tensor:
    """Returns the permutation of `count` indices that turns [outer, inner, width] runs into [inner, outer, width]."""
    return torch.arange(count).view(-1, outer, inner, width).transpose(1, 2).flatten()
