"""Integer weights arranged for torch's CPU kernels.

The int4 kernel's bytes differ by instruction set, so they are never stored. 8-bit codes in groups go through it too, as
two planes of nibbles; torch's int8 kernel takes only one symmetric scale for each row.
"""

import torch
from torch import Tensor

from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import unpack_bits

_INT4_GROUPS = (32, 64, 128, 256)
_TILE = 16


def fits_int4_kernel(format: Format, rows: int, columns: int) -> bool:
    grouped = format.group_size in _INT4_GROUPS and columns % format.group_size == 0
    return isinstance(format, Integer) and format.bits in (4, 8) and grouped and rows % _TILE == 0


def fits_int8_kernel(format: Format, columns: int) -> bool:
    """Other widths crash the kernel, or make it silently wrong."""
    by_row = isinstance(format, Integer) and format.symmetric and format.group_size is None
    return by_row and format.bits == 8 and columns % _TILE == 0


def to_planes(quantized: Quantized, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each plane's codes, and its [groups, rows, 2] scales and offsets for w = (code - 8) * scale + offset."""
    format, codes = quantized.format, quantized.codes
    assert isinstance(format, Integer)
    scales, zeros = quantized.grid["scales"].float(), format.zeros(quantized.grid)
    if format.bits == 4:
        planes = [(codes, scales, (8 - zeros) * scales)]
    else:
        planes = [(codes & 15, scales, (8 + 128 - zeros) * scales), (codes >> 4, 16 * scales, 0 * scales)]
    grids = torch.stack([torch.stack([scale.T, offset.T], -1) for _, scale, offset in planes])
    return torch.stack([_shuffled(nibbles) for nibbles, _, _ in planes]), grids.to(dtype)


def from_planes(planes: Tensor) -> Tensor:
    """The codes again. torch has no inverse, so its shuffle is read off by sending each place's number through it."""
    rows, columns = planes.shape[1], planes.shape[2] * 2
    places = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
    origins = torch.zeros_like(places)
    for shift in range(0, (rows * columns - 1).bit_length(), 4):
        origins |= unpack_bits(_shuffled(places >> shift & 15), 4, columns).int() << shift
    codes = torch.zeros(rows * columns, dtype=torch.uint8)
    for index, plane in enumerate(planes):
        codes[origins.flatten()] |= unpack_bits(plane, 4, columns).flatten() << 4 * index
    return codes.view(rows, columns)


def planes_product(x: Tensor, planes: Tensor, grids: Tensor, group_size: int) -> Tensor:
    product = torch._weight_int4pack_mm_for_cpu(x, planes[0], group_size, grids[0])
    return (
        product
        if len(planes) == 1
        else product.add_(torch._weight_int4pack_mm_for_cpu(x, planes[1], group_size, grids[1]))
    )


def _shuffled(nibbles: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(nibbles.int().contiguous(), 1)
