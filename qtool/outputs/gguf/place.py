"""Where one of a model's tensors lies in a GGUF file, and what is done to it on the way there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_FLOAT_ROLES = ("ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "token_types")


class Change(NamedTuple):
    forth: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


PLUS_ONE = Change(lambda values: values + 1, lambda values: values - 1)
NEGATED_EXP = Change(lambda values: -values.exp(), lambda values: (-values).log())


@dataclass(frozen=True, eq=False)
class Place:
    block: int | None
    role: str
    """llama.cpp's, as "attn_q"."""
    suffix: str
    """".weight", ".bias", or none."""
    shape: tuple[int, ...]
    """In the model."""
    expert: int | None = None
    """Its slice of a stack."""
    second_role: str | None = None
    """Where the file keeps the second half of its rows apart."""
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    change: Change | None = None
    file_shape: tuple[int, ...] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        prefix = "" if self.block is None else f"blk.{self.block}."
        return tuple(prefix + role + self.suffix for role in (self.role, self.second_role) if role)

    @property
    def piece_shape(self) -> tuple[int, ...]:
        """Of what it puts under each of its names."""
        first, *rest = self.file_shape or self.shape
        return first // len(self.names), *rest

    @property
    def is_matrix(self) -> bool:
        """Whether llama.cpp takes it in any type. The rest must be fp32."""
        return len(self.shape) == 2 and self.role not in _FLOAT_ROLES

    def rows_to_file(self, rows: Tensor) -> Tensor:
        return rows if self.row_order is None else rows[self.row_order]

    def rows_from_file(self, rows: Tensor) -> Tensor:
        return rows if self.row_order is None else rows[self.row_order.argsort()]

    def floats_to_file(self, values: Tensor) -> Tensor:
        values = self.rows_to_file(self.change.forth(values) if self.change else values)
        return values if self.column_order is None else values[:, self.column_order]

    def floats_from_file(self, values: Tensor) -> Tensor:
        values = self.rows_from_file(values.reshape(self.shape))
        values = values if self.column_order is None else values[:, self.column_order.argsort()]
        return self.change.back(values) if self.change else values


def transposed_order(count: int, outer: int, inner: int, width: int = 1) -> Tensor:
    """`count` places in runs of [outer, inner, width], with each run taken as [inner, outer, width]."""
    return torch.arange(count).view(-1, outer, inner, width).transpose(1, 2).flatten()
