"""The tensors of one layer."""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_bits, pack_words, packed_words, unpack_bits, unpack_words
from qtool.numeric.server_floats import Microscaled, Nvfp4, TensorFloat
from qtool.outputs.codec import Parts
from qtool.outputs.compressed_tensors.schemes import container
from qtool.storage.checkpoint import Header, Spec

_FP8 = torch.float8_e4m3fn
_FP32_MANTISSA = 23


def specs(layer: Layer, format: Format) -> Header:
    rows = layer.rows
    columns = layer.columns
    grid = format.grid_shape(layer.rows, layer.columns)
    found = {"weight_scale": Spec(format.scale_dtype, (1,) if isinstance(format, TensorFloat) else grid)}
    if isinstance(format, Nvfp4):
        found = {"weight_scale": Spec(_FP8, grid), "weight_global_scale": Spec(torch.float32, (1,))}
    elif isinstance(format, Microscaled):
        found = {"weight_scale": Spec(torch.uint8, grid)}
    if container(format) == "pack-quantized":
        found["weight_packed"] = Spec(torch.int32, (rows, packed_words(columns, format.bits)))
        found["weight_shape"] = Spec(torch.int64, (2,))
    elif format.bits == 4:
        found["weight_packed"] = Spec(torch.uint8, (rows, columns // 2))
    else:
        found["weight"] = Spec(torch.int8 if isinstance(format, Integer) else _FP8, (rows, columns))
    if "zeros" in format.grid_parts:
        found["weight_zero_point"] = Spec(torch.int32, (packed_words(rows, format.bits), grid[1]))
    return found


def pack(quantized: Quantized) -> dict[str, Tensor]:
    format = quantized.format
    codes = quantized.codes
    parts = _packed_scales(format, quantized.grid["scales"])
    # The layout packs signed values plus half their range, which are our unsigned codes.
    if container(format) == "pack-quantized":
        parts |= {"weight_packed": pack_words(codes, format.bits), "weight_shape": torch.tensor(codes.shape)}
    elif format.bits == 4:
        parts["weight_packed"] = pack_bits(codes, 4)
    elif isinstance(format, Integer):
        parts["weight"] = (codes ^ 128).view(torch.int8)
    else:
        parts["weight"] = codes.cpu().contiguous().view(_FP8)
    if "zeros" in format.grid_parts:
        parts["weight_zero_point"] = pack_words(quantized.grid["zeros"].T, format.bits).T
    return parts


def unpack(layer: Layer, format: Format, parts: Parts) -> Quantized:
    format, scales = _unpacked_scales(format, layer.rows, parts)
    grid = {"scales": scales}
    if "zeros" in format.grid_parts:
        grid["zeros"] = unpack_words(parts("weight_zero_point").T, format.bits, layer.rows).T
    if container(format) == "pack-quantized":
        codes = unpack_words(parts("weight_packed"), format.bits, layer.columns)
    elif format.bits == 4:
        codes = unpack_bits(parts("weight_packed"), 4, layer.columns)
    else:
        codes = parts("weight").view(torch.uint8)
        codes = codes ^ 128 if isinstance(format, Integer) else codes
    return Quantized(format, codes, grid)


def _packed_scales(format: Format, scales: Tensor) -> dict[str, Tensor]:
    if isinstance(format, Nvfp4):
        assert format.global_scale, "the pipeline fixes it for each set of joined layers"
        stored = (scales * format.global_scale).cpu().to(_FP8)
        return {"weight_scale": stored, "weight_global_scale": torch.tensor([format.global_scale], dtype=torch.float32)}
    if isinstance(format, Microscaled):
        return {"weight_scale": (scales.view(torch.int32) >> _FP32_MANTISSA).to(torch.uint8)}
    return {"weight_scale": scales[0] if isinstance(format, TensorFloat) else scales}


def _unpacked_scales(format: Format, rows: int, parts: Parts) -> tuple[Format, Tensor]:
    stored = parts("weight_scale")
    if isinstance(format, Nvfp4):
        overall = parts("weight_global_scale").float()
        return replace(format, global_scale=float(overall)), stored.float() / overall
    if isinstance(format, Microscaled):
        return format, torch.exp2(stored.float() - 127)
    return format, stored.repeat(rows, 1) if isinstance(format, TensorFloat) else stored
