"""MLX's affine format: integers with a float scale and a float bias for each group."""

from dataclasses import dataclass

import torch

from qtool.numeric.blocks import OffsetBlocks


@dataclass(frozen=True, kw_only=True)
class Affine(OffsetBlocks):
    own_layout = "mlx"

    @classmethod
    def of(cls, bits: int, group_size: int | None, scale_dtype: torch.dtype) -> "Affine":
        return cls(name=f"int{bits}", bits=bits, top=2**bits - 1, group_size=group_size, scale_dtype=scale_dtype)

    def __str__(self) -> str:
        return f"{self.name}, {self.grouping}, affine"
