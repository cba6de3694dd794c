"""Packs and unpacks the tensors of one compressed-tensors layer, with its input and KV cache scales."""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.serving import CacheRounding, InputRounding, RunTimeRounding
from qtool.numeric.format import Format, InputFormat, Quantized
from qtool.numeric.input_formats import FP8_GROUP, NVFP4_INPUTS
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_bits, pack_words, packed_words
from qtool.numeric.server_floats import FP8_BLOCKS, Microscaled, Nvfp4, TensorFloat
from qtool.outputs.codec import Codec, Parts
from qtool.outputs.compressed_tensors.schemes import container
from qtool.storage.checkpoint import Header, Spec
from qtool.storage.decoders.compressed_tensors import read_floats, read_integers

_FP8 = torch.float8_e4m3fn
_FP32_MANTISSA = 23


class CompressedTensorsCodec(Codec):
    codes_part = "weight_packed"

    def stored(self, format: Format) -> Format:
        if format.inputs == FP8_GROUP:
            return replace(FP8_BLOCKS, inputs=FP8_GROUP, scale_dtype=self.dtype)
        return format if isinstance(format, Nvfp4 | Microscaled) else super().stored(format)

    def specs(self, layer: Layer, format: Format) -> Header:
        grid = format.grid_shape(layer.rows, layer.columns)
        found = {"weight_scale": Spec(format.scale_dtype, (1,) if isinstance(format, TensorFloat) else grid)}
        if isinstance(format, Nvfp4):
            found = {"weight_scale": Spec(_FP8, grid), "weight_global_scale": Spec(torch.float32, (1,))}
        elif isinstance(format, Microscaled):
            found = {"weight_scale": Spec(torch.uint8, grid)}
        if container(format) == "pack-quantized":
            found["weight_packed"] = Spec(torch.int32, (layer.rows, packed_words(layer.columns, format.bits)))
            found["weight_shape"] = Spec(torch.int64, (2,))
        elif format.bits == 4:
            found["weight_packed"] = Spec(torch.uint8, (layer.rows, layer.columns // 2))
        else:
            found["weight"] = Spec(torch.int8 if isinstance(format, Integer) else _FP8, (layer.rows, layer.columns))
        if "zeros" in format.grid_parts:
            found["weight_zero_point"] = Spec(torch.int32, (packed_words(layer.rows, format.bits), grid[1]))
        return found | self._input_specs(format.inputs)

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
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

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        tensors = {part: parts(part) for part in self.specs(layer, format)}
        if isinstance(format, Integer):
            return read_integers(tensors, format.bits, layer.columns).in_format(format)
        codes, scales = read_floats(tensors, layer.columns)
        if isinstance(format, Nvfp4):
            format = replace(format, global_scale=float(tensors["weight_global_scale"]))
        elif isinstance(format, TensorFloat):
            scales = scales.repeat(layer.rows, 1)
        return Quantized(format, codes, {"scales": scales})

    @property
    def cache_specs(self) -> Header:
        return dict.fromkeys(("k_scale", "v_scale"), Spec(self.dtype, (1,)))

    def pack_serving(self, rounding: RunTimeRounding) -> dict[str, Tensor]:
        if isinstance(rounding, CacheRounding):
            scales = zip(self.cache_specs, (rounding.key_scale, rounding.value_scale), strict=True)
            return {part: torch.tensor([scale], dtype=self.dtype) for part, scale in scales}
        assert isinstance(rounding, InputRounding)
        specs = self._input_specs(rounding.format)
        return {part: torch.tensor([rounding.scale], dtype=spec.dtype) for part, spec in specs.items()}

    def unpack_serving(self, format: Format | None, parts: Parts) -> InputRounding | CacheRounding | None:
        if format is None:
            return CacheRounding(*(float(parts(part)) for part in self.cache_specs))
        if format.inputs is None:
            return None
        return InputRounding(format.inputs, *(float(parts(part)) for part in self._input_specs(format.inputs)))

    def _input_specs(self, inputs: InputFormat | None) -> Header:
        if inputs == NVFP4_INPUTS:
            return {"input_global_scale": Spec(torch.float32, (1,))}
        return {"input_scale": Spec(self.dtype, (1,))} if inputs and inputs.is_static else {}


def _packed_scales(format: Format, scales: Tensor) -> dict[str, Tensor]:
    if isinstance(format, Nvfp4):
        assert format.global_scale, "the pipeline fixes it for each set of fused layers"
        stored = (scales * format.global_scale).cpu().to(_FP8)
        return {"weight_scale": stored, "weight_global_scale": torch.tensor([format.global_scale], dtype=torch.float32)}
    if isinstance(format, Microscaled):
        return {"weight_scale": (scales.view(torch.int32) >> _FP32_MANTISSA).to(torch.uint8)}
    return {"weight_scale": scales[0] if isinstance(format, TensorFloat) else scales}
