"""A quantized matrix at its true size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric.format import Format, Quantized
from qtool.numeric.packing import pack_bits, unpack_bits


@dataclass(frozen=True)
class Packed:
    """`parts` holds "codes" and the grid. Codes and zero points are bit streams, one for each row."""

    format: Format
    columns: int
    parts: dict[str, Tensor]

    @classmethod
    def of(cls, quantized: Quantized) -> "Packed":
        parts = {"codes": quantized.codes, **quantized.grid}
        bits = quantized.format.bits
        packed = {name: part if part.is_floating_point() else pack_bits(part, bits) for name, part in parts.items()}
        return cls(quantized.format, quantized.codes.shape[1], packed)

    def unpack(self, rows: Tensor | slice = slice(None)) -> Quantized:
        """Only the rows asked for are touched. Where rows share a grid, a slice must start where a block does."""
        number, codes = self.format, self.parts["codes"]
        grid_rows = rows
        if number.group_rows > 1:
            grid_rows = torch.arange(len(codes), device=codes.device)[rows][:: number.group_rows] // number.group_rows
        groups = self.parts["scales"].shape[1]
        grid = {
            name: part[grid_rows] if part.is_floating_point() else unpack_bits(part[grid_rows], number.bits, groups)
            for name, part in self.parts.items()
            if name != "codes"
        }
        return Quantized(number, unpack_bits(codes[rows], number.bits, self.columns), grid)
