"""Writes and reads AutoAWQ's GEMM layout, which vLLM opens, and transformers through GPTQModel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_awq
from qtool.outputs import stock_loader
from qtool.outputs.codec import Parts
from qtool.outputs.gptq import GptqModelLayout
from qtool.outputs.layout import float_linears, is_left_float
from qtool.storage.checkpoint import Header, Spec
from qtool.storage.decoders.awq import PARTS, is_gemm, read_awq


class AwqGemm(GptqModelLayout):
    name = "awq"

    def objection(self, layer: Layer, format: Format) -> str | None:
        if not isinstance(format, Integer) or format.bits != 4 or format.symmetric or not format.group_size:
            return f"it holds only asymmetric int4 in groups, not {format}"
        if layer.transposed or layer.expert or layer.kind != "linear":
            return "it holds only the nn.Linear layers of the blocks"
        return "it needs a multiple of 8 outputs" if layer.rows % 8 else None

    def model_objection(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

        model_type = outline.model.config.model_type
        if model_type in AWQ_SCALES_MAPPINGS:
            return f"its loaders expect activation scales for a {model_type} model, which qtool does not write"
        if len(set(formats.values())) > 1:
            return "it has one group size for the whole model"
        return stock_loader.objection(outline, formats, self.name)

    def cautions(self, outline: Skeleton, formats: Mapping[str, Format]) -> list[str]:
        return ["transformers opens the AWQ layout only with `pip install gptqmodel`."]

    def specs(self, layer: Layer, format: Format) -> Header:
        _, groups = format.grid_shape(layer.rows, layer.columns)
        return {
            "qweight": Spec(torch.int32, (layer.columns, layer.rows // 8)),
            "qzeros": Spec(torch.int32, (groups, layer.rows // 8)),
            "scales": Spec(torch.float16, (groups, layer.rows)),
        }

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        grid = quantized.grid
        return {
            "qweight": pack_awq(quantized.codes),
            "qzeros": pack_awq(grid["zeros"]),
            "scales": grid["scales"].T.half(),
        }

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        return read_awq({part: parts(part) for part in PARTS}).in_format(format)

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        return {
            "bits": 4,
            "group_size": next(iter(formats.values())).group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": float_linears(formats, outline),
        }

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        return None if is_gemm(config) else "an AWQ layout other than 4-bit GEMM with zero points"

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if is_left_float(layer, config.get("modules_to_not_convert"), parts, "qzeros"):
            return None
        return named_format("int4", group_size=config["group_size"] if config["group_size"] > 0 else None)
