"""Writes and reads AutoGPTQ's layout, for the many loaders that know only that one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_words, packed_words
from qtool.outputs import stock_loader, vllm
from qtool.outputs.codec import Parts, has_part
from qtool.outputs.layout import Layout, float_linears, refuse_act_order
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.loader_rules import PACKED
from qtool.outputs.vllm_models import class_objection
from qtool.storage.checkpoint import Header, Spec
from qtool.storage.decoders.gptq import BITS, PARTS, VERSIONS, read_gptq, version_of


class GptqModelLayout(Layout[Skeleton]):
    """The base of the GPTQ and AWQ layouts, which store fp16 scales and open in vLLM and through GPTQModel."""

    codes_part = "qweight"
    loader_package = "gptqmodel"
    in_memory: ClassVar = {"transformers": PACKED, "vLLM": PACKED}

    def stored(self, format: Format) -> Format:
        if self.dtype == torch.bfloat16 and isinstance(format, Integer):  # vLLM casts the scales to bf16
            return replace(format, scale_dtype=self.dtype, passes_through_fp16=True)
        return replace(format, scale_dtype=torch.float16)

    def runs_on(self, outline: Skeleton, formats: Mapping[str, Format]) -> dict[str, Loader]:
        others = {"transformers": Loader([("opens it, with GPTQModel installed", False)]), "qtool": OPENS}
        if next(iter(formats.values())).bits < 4 or class_objection(outline):
            return others
        return {"vllm": vllm.loader(outline, formats, is_tried=False)} | others


class Gptq(GptqModelLayout):
    """The GPTQ layout, always written symmetric: it stores zero points minus one, and loaders disagree about a 0."""

    name = "gptq"

    def adapted(self, outline: Skeleton, formats: Mapping[str, Format]) -> tuple[dict[str, Format], list[str]]:
        symmetric: dict[str, Format] = {
            name: replace(format, symmetric=True) for name, format in formats.items() if isinstance(format, Integer)
        }
        note = "The integers are symmetric, as GPTQ's fast kernels require."
        return symmetric, [] if symmetric == formats else [note]

    def objection(self, layer: Layer, format: Format) -> str | None:
        if not isinstance(format, Integer) or format.bits not in BITS:
            return f"it holds only integers of 2, 3, 4 or 8 bits, not {format}"
        if layer.transposed or layer.expert or layer.kind != "linear":
            return "qtool writes it only for the nn.Linear layers of a dense model's blocks"
        return "it needs a multiple of 32 inputs and outputs" if layer.rows % 32 or layer.columns % 32 else None

    def model_objection(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        if len(set(formats.values())) > 1:
            return "it has one scheme for the whole model"
        if not outline.continues_text or outline.towers:
            return "its loaders take only language models with no vision or audio tower"
        if len({_block_layers(outline, formats, block) for block in outline.blocks}) > 1:
            return "its loaders need the same layers quantized in every block"
        return stock_loader.objection(outline, formats, self.name)

    def cautions(self, outline: Skeleton, formats: Mapping[str, Format]) -> list[str]:
        cautions = ["transformers opens the GPTQ layout only with `pip install gptqmodel optimum`."]
        if self.dtype != torch.float16:
            cautions.append("Older GPTQ kernels compute in fp16, where activations above 65504 overflow.")
        return cautions

    def specs(self, layer: Layer, format: Format) -> Header:
        _, groups = format.grid_shape(layer.rows, layer.columns)
        return {
            "qweight": Spec(torch.int32, (packed_words(layer.columns, format.bits), layer.rows)),
            "qzeros": Spec(torch.int32, (groups, packed_words(layer.rows, format.bits))),
            "scales": Spec(torch.float16, (groups, layer.rows)),
            "g_idx": Spec(torch.int32, (layer.columns,)),
        }

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        format = quantized.format
        scales = quantized.grid["scales"].T
        columns = quantized.codes.shape[1]
        zeros_less_one = torch.full(scales.shape, 2 ** (format.bits - 1) - 1, dtype=torch.uint8)
        return {
            "qweight": pack_words(quantized.codes, format.bits).T,
            "qzeros": pack_words(zeros_less_one, format.bits),
            "scales": scales.half(),
            "g_idx": torch.arange(columns, dtype=torch.int32) // format.group_width(columns),
        }

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        return read_gptq({part: parts(part) for part in PARTS}).in_format(format)

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        format = next(iter(formats.values()))
        roles = _block_layers(outline, formats, outline.blocks[0])
        skipped = (name for name in float_linears(formats, outline) if f"{name}.weight" not in outline.outer_keys)
        return {
            "bits": format.bits,
            "group_size": format.group_size or -1,
            "sym": True,
            "desc_act": False,
            "lm_head": False,
            "checkpoint_format": "gptq",
            "modules_in_block_to_quantize": [list(roles)],
            "dynamic": {f"-:^{re.escape(name)}$": {} for name in skipped},
        }

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        has_overrides = any(not key.startswith("-:") for key in config.get("dynamic") or ())
        if version_of(config) not in VERSIONS or not config.get("sym", True) or config.get("desc_act") or has_overrides:
            return "a GPTQ layout with zero points, act-order, mixed schemes or another packing"
        return None

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if not has_part(parts, "qzeros"):
            return None
        size = config["group_size"] if config["group_size"] > 0 else None
        format = named_format(f"int{config['bits']}", group_size=size, symmetric=True)
        refuse_act_order(layer, format, parts, "g_idx")
        return format


def _block_layers(outline: Skeleton, formats: Mapping[str, Format], block: str) -> tuple[str, ...]:
    layers = (key.removesuffix(".weight") for key in outline.keys_of(block))
    return tuple(name.removeprefix(f"{block}.") for name in layers if name in formats)
