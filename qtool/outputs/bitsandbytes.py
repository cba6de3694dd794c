"""Writes and reads bitsandbytes' nf4 layout, which transformers keeps packed in memory."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.bnb import BLOCK_SIZES, NESTED_BLOCK, nest_scales
from qtool.numeric.catalog import named_format
from qtool.numeric.codebook import BEFORE_NESTING, Codebook
from qtool.numeric.format import Format, Quantized
from qtool.outputs import stock_loader
from qtool.outputs.codec import Parts
from qtool.outputs.layout import Layout, float_linears, is_left_float
from qtool.outputs.loader_rules import PACKED
from qtool.storage.checkpoint import Header, Spec, dtype_name
from qtool.storage.decoders.bitsandbytes import STATE, read_4bit, read_state

_STATE = f"weight{STATE}"
_LONGEST_FLOAT = -1.1754943508222875e-38


class Bitsandbytes(Layout[Skeleton]):
    name = "bitsandbytes"
    codes_part = "weight"
    loader_package = "bitsandbytes"
    in_memory: ClassVar = {"transformers": PACKED}

    def stored(self, format: Format) -> Format:
        return replace(format, scale_dtype=torch.float32)

    def objection(self, layer: Layer, format: Format) -> str | None:
        if format.name != "nf4":
            return f"it holds only nf4, not {format.name}"
        if format.group_size not in BLOCK_SIZES:
            return "its groups are a power of two from 32 to 4096"
        if layer.kind == "embedding" or layer.subclassed or layer.expert:
            return "transformers converts only plain linear layers"
        return "its CPU kernel needs a multiple of 32 outputs" if layer.rows % 32 else None

    def model_objection(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        if len({_is_nested(format) for format in formats.values()}) > 1:
            return "double quantization is on or off for the whole model"
        for name in formats:
            if stock_loader.is_read_directly(outline, name):
                return f"the model's code reads a weight that bitsandbytes keeps packed ({name})"
        return stock_loader.objection(outline, formats, self.name)

    def specs(self, layer: Layer, format: Format) -> Header:
        blocks = layer.rows * format.grid_shape(layer.rows, layer.columns)[1]
        specs = {
            "weight": Spec(torch.uint8, (layer.rows * layer.columns // 2, 1)),
            "weight.absmax": Spec(torch.uint8 if _is_nested(format) else torch.float32, (blocks,)),
            "weight.quant_map": Spec(torch.float32, (16,)),
            _STATE + format.name: Spec(torch.uint8, (len(self._state(format, (layer.rows, layer.columns))),)),
        }
        if _is_nested(format):
            specs["weight.nested_absmax"] = Spec(torch.float32, (-(-blocks // NESTED_BLOCK),))
            specs["weight.nested_quant_map"] = Spec(torch.float32, (256,))
        return specs

    def accepts(self, part: str, expected: Spec, found: Spec) -> bool:
        return part.startswith(_STATE) or super().accepts(part, expected, found)

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        format = quantized.format
        codes = quantized.codes
        assert isinstance(format, Codebook)
        pairs = codes.reshape(-1, 2)
        absmax = quantized.grid.get(BEFORE_NESTING, quantized.grid["scales"]).flatten().cpu()
        parts = {
            "weight": pairs[:, :1] << 4 | pairs[:, 1:],
            "weight.absmax": absmax,
            "weight.quant_map": format.table(absmax.device),
        }
        state = self._state(format, tuple(codes.shape))
        if format.double_quant:
            parts["weight.absmax"], offset, nested = nest_scales(absmax)
            parts |= {"weight.nested_absmax": nested.absmax, "weight.nested_quant_map": nested.code}
            # The header was written before the offset was known; JSON ignores the padding.
            state = self._state(format, tuple(codes.shape), float(offset)).ljust(len(state))
        return parts | {_STATE + format.name: torch.tensor(list(state), dtype=torch.uint8)}

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        tensors = {part.removeprefix("weight"): parts(part) for part in self.specs(layer, format)}
        codes, absmax = read_4bit(tensors, read_state(tensors[STATE + format.name]))
        if format.name == "fp4":
            codes = _fp4_values().argsort().argsort().to(torch.uint8)[codes.int()]
        return Quantized(format, codes.view(layer.rows, layer.columns), {"scales": absmax.view(layer.rows, -1)})

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        return {
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": dtype_name(self.dtype),
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": any(_is_nested(format) for format in formats.values()),
            "llm_int8_skip_modules": float_linears(formats, outline),
        }

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        return "LLM.int8, which quantizes activations" if config.get("load_in_8bit") else None

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if is_left_float(layer, config.get("llm_int8_skip_modules"), parts, "weight.quant_map"):
            return None
        kind = config["bnb_4bit_quant_type"]
        size = read_state(parts(_STATE + kind))["blocksize"]
        nested = config["bnb_4bit_use_double_quant"]
        if kind == "fp4":
            levels = tuple(_fp4_values().sort().values.tolist())
            return Codebook(name=kind, bits=4, levels=levels, group_size=size, double_quant=nested)
        return named_format(kind, group_size=size, double_quant=nested)

    def _state(self, format: Format, shape: tuple[int, ...], offset: float = _LONGEST_FLOAT) -> bytes:
        state = {"quant_type": "nf4", "blocksize": format.group_size, "dtype": dtype_name(self.dtype), "shape": shape}
        nested = {"nested_blocksize": NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": offset}
        return json.dumps(state | nested if _is_nested(format) else state).encode()


def _is_nested(format: Format) -> bool:
    return isinstance(format, Codebook) and format.double_quant


def _fp4_values() -> Tensor:
    """Returns bitsandbytes' fp4 value for each code. Unlike nf4's values, they are not sorted."""
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type("fp4", device="cpu")
