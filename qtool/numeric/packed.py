"""Holds a quantized matrix with its codes bit-packed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_bits, packed_bytes, unpack_bits
from qtool.numeric.rowwise import Rowwise


@dataclass(frozen=True)
class Packed:
    """A bit-packed matrix. `parts` holds "codes", "scales" and so on. Codes and zero points are packed by row."""

    format: Format
    columns: int
    parts: dict[str, Tensor]

    @classmethod
    def of(cls, quantized: Quantized) -> "Packed":
        parts = {"codes": quantized.codes, **quantized.grid}
        bits = quantized.format.code_bits
        packed = {name: part if part.is_floating_point() else pack_bits(part, bits) for name, part in parts.items()}
        return cls(quantized.format, quantized.codes.shape[1], packed)

    @classmethod
    def empty(cls, format: Format, rows: int, columns: int, device: torch.device) -> "Packed":
        specs = part_specs(format, rows, columns).items()
        parts = {name: torch.empty(shape, dtype=dtype, device=device) for name, (dtype, shape) in specs}
        return cls(format, columns, parts)

    @property
    def rows(self) -> int:
        return len(self.parts["codes"])

    def with_its_own_scale_dtype(self) -> "Packed":
        """Returns a copy whose format has the dtype of the loaded scales, which a config does not record."""
        return replace(self, format=replace(self.format, scale_dtype=self.parts["scales"].dtype))

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.unpack(rows).decode()

    def unpack(self, rows: Tensor | slice = slice(None)) -> Quantized:
        """Unpacks the given rows to one code for each weight, without touching the other rows."""
        format = self.format
        codes = self.parts["codes"]
        grid_rows = rows
        if format.group_rows > 1 and not (isinstance(rows, slice) and rows == slice(None)):
            grid_rows = torch.arange(len(codes), device=codes.device)[rows] // format.group_rows
            format = replace(format, group_rows=1)
        groups = self.parts["scales"].shape[1]
        grid = {name: self.parts[name][grid_rows] for name in format.grid_parts}
        if "zeros" in grid:
            grid["zeros"] = unpack_bits(grid["zeros"], format.code_bits, groups)
        return Quantized(format, unpack_bits(codes[rows], format.code_bits, self.columns), grid)


def part_specs(format: Format, rows: int, columns: int) -> dict[str, tuple[torch.dtype, tuple[int, int]]]:
    specs = {"codes": (torch.uint8, (rows, packed_bytes(columns, format.code_bits)))}
    for name in format.grid_parts:
        height, width = format.part_shape(name, rows, columns)
        if name == "zeros":
            specs[name] = torch.uint8, (height, packed_bytes(width, format.code_bits))
        else:
            specs[name] = format.scale_dtype, (height, width)
    return specs


def with_packed_scales(format: Format, weight_dtype: torch.dtype) -> Format:
    """Returns the format with the scale dtype that qtool's own packed modules use for weights of this dtype."""
    if isinstance(format, Rowwise):
        return format
    # A small float's scale is hundreds of times less than its weights, which fp16 holds poorly.
    narrow = isinstance(format, Integer) and weight_dtype in (torch.float16, torch.bfloat16)
    return replace(format, scale_dtype=weight_dtype if narrow else torch.float32)
