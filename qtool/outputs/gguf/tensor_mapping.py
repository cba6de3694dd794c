"""Where one of a model's tensors lies in a GGUF file, and what is done to it on the way there."""

import math
import re
from collections.abc import Callable, Sequence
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
"""llama.cpp computes with these only as floats, or `llama-quantize` leaves them so."""


class ValueChange(NamedTuple):
    forth: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


PLUS_ONE = ValueChange(lambda values: values + 1, lambda values: values - 1)
NEGATED_EXP = ValueChange(lambda values: -values.exp(), lambda values: (-values).log())


class Piece(NamedTuple):
    """A run of a tensor's rows, within one of the file's tensors. A vector's rows are its values."""

    name: str
    tensor_shape: tuple[int, ...]
    start: int
    """How many such rows come before it in the file's tensor."""
    first: int
    """Its first row among those of the model's tensor, once they are in the file's order."""
    rows: int
    is_transposed: bool = False
    """Whether the file swaps the last two dimensions. Such a piece fills its tensor."""


@dataclass(frozen=True, eq=False)
class TensorMapping:
    block: int | None
    role: str
    """llama.cpp's, as "attn_q"."""
    suffix: str
    """".weight", ".bias", or none."""
    shape: tuple[int, ...]
    """In the model."""
    expert: int | None = None
    experts: int = 0
    """Its slice of a stack, and how many that has."""
    second_role: str | None = None
    """Where the file keeps the second half of its rows apart."""
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    change: ValueChange | None = None
    file_shape: tuple[int, ...] | None = None
    stated_pieces: tuple[Piece, ...] = ()
    """Where the fields above do not say how it is laid out."""
    is_conv1d: bool = False
    """GPT-2 has [inputs, outputs], and the file the reverse."""
    stays_float: bool = False
    float_dtype: torch.dtype | None = None
    """If it is not quantized. By default a matrix keeps its own, and the rest are fp32."""

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "TensorMapping":
        """Of a tensor that the file has just as it is."""
        return cls(*parts_of(name), shape)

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
        """The values in one row."""
        return math.prod(self.shape) // self.rows

    @cached_property
    def is_matrix(self) -> bool:
        """Whether llama.cpp takes it in any type."""
        return len(self.shape) == 2 and not self.stays_float and may_be_quantized(self.role + self.suffix)

    def rows_to_file(self, rows: Tensor) -> Tensor:
        """The contents of its pieces, end to end."""
        ordered = rows if self.row_order is None else rows[self.row_order]
        parts = [_swapped(ordered[piece.first : piece.first + piece.rows], piece) for piece in self.pieces]
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])

    def rows_from_file(self, parts: Sequence[Tensor]) -> Tensor:
        """Rows that the file leaves out, as those of a table that no token has, are zeros."""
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
        values = self.change.forth(values) if self.change else values
        return self.rows_to_file(values if self.column_order is None else values[:, self.column_order])

    def floats_from_file(self, parts: Sequence[Tensor]) -> Tensor:
        values = self.rows_from_file(parts)
        values = values if self.column_order is None else values[:, self.column_order.argsort()]
        values = self.change.back(values) if self.change else values
        return values.T.contiguous() if self.is_conv1d else values.reshape(self.shape)


def _swapped(rows: Tensor, piece: Piece) -> Tensor:
    if not piece.is_transposed:
        return rows
    *outer, columns, inner_rows = piece.tensor_shape
    return rows.reshape(*outer, inner_rows, columns).mT


def parts_of(name: str) -> tuple[int | None, str, str]:
    """The block, the role and the suffix in one of llama.cpp's names."""
    found = _NAME.fullmatch(name)
    assert found
    return int(found["block"]) if found["block"] else None, found["role"], found["suffix"] or ""


def may_be_quantized(name: str) -> bool:
    return name.endswith(".weight") and not _FLOAT_NAMES.search(name)


def transposed_order(count: int, outer: int, inner: int, width: int = 1) -> Tensor:
    """`count` places in runs of [outer, inner, width], with each run taken as [inner, outer, width]."""
    return torch.arange(count).view(-1, outer, inner, width).transpose(1, 2).flatten()
