"""Rearranges integer weights for torch's built-in matmul kernels, on a CPU and on CUDA.

The int4 kernels' bytes differ by instruction set, so they are never stored. 8-bit codes in groups go through them too,
as two planes of nibbles; torch's int8 kernel takes only one symmetric scale for each row.
"""

from functools import cache

import torch
from torch import Tensor

from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import unpack_bits

_INT4_GROUPS = (32, 64, 128, 256)
_TILE = 16
_CUDA_TILES = 2
"""The number of 16-column tiles that CUDA's int4 kernel loads at once. More would need wider layers."""


def fits_int4_kernel(format: Format, rows: int, columns: int) -> bool:
    grouped = format.group_size in _INT4_GROUPS and columns % format.group_size == 0
    return isinstance(format, Integer) and format.bits in (4, 8) and grouped and rows % _TILE == 0


def has_int4_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether to use torch's int4 kernel. On a CPU it is slower than dequantizing in every dtype but bf16."""
    return dtype == torch.bfloat16 and (device.type == "cpu" or _int4_kernel_works_on_cuda(device))


@cache
def _int4_kernel_works_on_cuda(device: torch.device) -> bool:
    """Tests torch's private int4 CUDA kernel, which needs bf16 on Ampere or later, once on a small layer."""
    if device.type != "cuda":
        return False
    weight, x = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0)).to(device)
    quantized = named_format("int4", group_size=32).quantize(weight)
    try:
        planes, grids = to_planes(quantized, torch.bfloat16)
        found = planes_product(x.bfloat16(), planes, grids, 32)
        codes = from_planes(planes, *weight.shape)
    except (RuntimeError, NotImplementedError, AttributeError):
        return False
    expected = x @ quantized.decode().T
    return torch.equal(codes, quantized.codes) and bool((found - expected).norm() < 0.02 * expected.norm())


def fits_int8_kernel(format: Format, columns: int) -> bool:
    """Returns whether torch's int8 kernel suits a layer. Other widths crash it or give silently wrong results."""
    by_row = isinstance(format, Integer) and format.symmetric and format.group_size is None
    return by_row and format.bits == 8 and columns % _TILE == 0


def to_planes(quantized: Quantized, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns 4-bit planes of codes, with [groups, rows, 2] scales and offsets for w = (code - 8) * scale + offset."""
    format = quantized.format
    codes = quantized.codes
    assert isinstance(format, Integer)
    scales = quantized.grid["scales"].float()
    zeros = format.zeros(quantized.grid)
    if format.bits == 4:
        planes = [(codes, scales, (8 - zeros) * scales)]
    else:
        planes = [(codes & 15, scales, (8 + 128 - zeros) * scales), (codes >> 4, 16 * scales, 0 * scales)]
    grids = torch.stack([torch.stack([scale.T, offset.T], -1) for _, scale, offset in planes])
    return torch.stack([_shuffled(nibbles) for nibbles, _, _ in planes]), grids.to(dtype)


def from_planes(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Recovers codes from the int4 kernel's layout. torch has no inverse, so indices are sent through its shuffle."""
    places = torch.arange(rows * columns, dtype=torch.int32, device=planes.device).view(rows, columns)
    origins = torch.zeros_like(places)
    for shift in range(0, (rows * columns - 1).bit_length(), 4):
        origins |= _nibbles(_shuffled(places >> shift & 15), rows).int() << shift
    codes = torch.zeros(rows * columns, dtype=torch.uint8, device=planes.device)
    for index, plane in enumerate(planes):
        codes[origins.flatten()] |= _nibbles(plane, rows).flatten() << 4 * index
    return codes.view(rows, columns)


def planes_product(x: Tensor, planes: Tensor, grids: Tensor, group_size: int) -> Tensor:
    kernel = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    product = kernel(x, planes[0], group_size, grids[0])
    return product if len(planes) == 1 else product.add_(kernel(x, planes[1], group_size, grids[1]))


def _shuffled(nibbles: Tensor) -> Tensor:
    if nibbles.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(nibbles.int().contiguous(), 1)
    pairs = (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(torch.uint8)
    return torch._convert_weight_to_int4pack(pairs.contiguous(), _CUDA_TILES)


def _nibbles(plane: Tensor, rows: int) -> Tensor:
    content = plane.contiguous().view(torch.uint8).view(rows, -1)
    return unpack_bits(content, 4, 2 * content.shape[1])
