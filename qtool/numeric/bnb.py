"""Quantizes tensors to 4 bits with bitsandbytes' own state object, on any device."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError, QtoolWarning
from qtool.numeric.tensor import check_floats

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
NESTED_BLOCK = 256


def quantize_4bit(
    tensor: Tensor,
    quant_type: str = "nf4",
    *,
    blocksize: int | None = 64,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, Any]:
    """Works like `bitsandbytes.functional.quantize_4bit`, but keeps every tensor on the input's device, even meta."""
    from bitsandbytes import functional

    check_floats(tensor, "tensor")
    blocksize = 64 if blocksize is None else blocksize
    if blocksize not in BLOCK_SIZES:
        raise InputError(f"`blocksize` must be one of {', '.join(map(str, BLOCK_SIZES))}, not {blocksize!r}.")
    if quant_type not in ("nf4", "fp4"):
        raise InputError(f"`quant_type` must be 'nf4' or 'fp4', not {quant_type!r}.")
    if (tensor.numel() + 1) // 2 % quant_storage.itemsize:
        raise InputError(f"{tensor.numel()} values do not fill whole words of `quant_storage`. Use torch.uint8.")
    # bitsandbytes cannot dequantize a tensor of no dimensions.
    dense = torch.atleast_1d(tensor.detach()).contiguous()
    width = dense.shape[-1]
    straddles_rows = dense.numel() > max(width, blocksize) and width % blocksize
    if dense.is_cpu and straddles_rows and width % 16 == 0 and blocksize < 2048:
        warnings.warn(
            f"Blocks of {blocksize} straddle rows of {width}, which bitsandbytes 0.50 dequantizes wrongly on CPUs with "
            "AVX-512. Choose a `blocksize` that divides the rows, or quantize `tensor.flatten()`.",
            QtoolWarning,
            stacklevel=2,
        )
    packed, state = functional.quantize_4bit(
        dense, blocksize=blocksize, quant_type=quant_type, quant_storage=quant_storage
    )
    if compress_statistics:
        state.absmax, state.offset, state.state2 = nest_scales(state.absmax)
        state.nested = True
    return packed, state


def nest_scales(absmax: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Applies double quantization to scales. Returns their 8-bit codes, their mean, and the state to decode them."""
    from bitsandbytes import functional

    offset = absmax.mean() if len(absmax) else absmax.new_zeros(())
    # Left to itself, bitsandbytes moves one global codebook to each caller's device: after meta, it is lost for good.
    table = _nested_table().to(absmax.device, copy=True)
    codes, state = functional.quantize_blockwise(absmax - offset, code=table, blocksize=NESTED_BLOCK)
    return codes, offset, state


def unnest_scales(codes: Tensor, table: Tensor, peaks: Tensor, block: int, offset: float) -> Tensor:
    return table[codes.int()] * peaks.repeat_interleave(block)[: len(codes)] + offset


@cache
def _nested_table() -> Tensor:
    from bitsandbytes import functional

    with torch.device("cpu"):
        return functional.create_dynamic_map()
