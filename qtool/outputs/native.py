"""qtool's own layout, for what no stock loader gets right. `qtool.load` opens it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.model.layers import Layer
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packed import Packed
from qtool.numeric.packing import packed_bytes
from qtool.outputs.layout import Layout, Parts, by_format
from qtool.storage.checkpoint import Header, Spec

LAYOUT_VERSION = 1
_SETTINGS = ("group_size", "group_rows", "symmetric")


class Native(Layout):
    name = "qtool"
    codes_part = "weight"
    holds_short_groups = True
    loading_code = "import qtool; model = qtool.load({!r})"
    loader_package = None

    def stored(self, number: Format) -> Format:
        # A small float's scale is hundreds of times less than its weights, which fp16 holds poorly.
        return replace(number, scale_dtype=self.dtype if isinstance(number, Integer) else torch.float32)

    def objection(self, layer: Layer, number: Format) -> str | None:
        return "it has no double quantization" if getattr(number, "double_quant", False) else None

    def cautions(self, formats: Mapping[str, Format]) -> list[str]:
        return ["The result needs `qtool.load`: stock loaders do not open qtool's own layout."]

    def specs(self, layer: Layer, number: Format) -> Header:
        rows, groups = number.grid_shape(layer.rows, layer.columns)
        specs = {
            "weight": Spec(torch.uint8, (layer.rows * packed_bytes(layer.columns, number.bits),)),
            "weight_scales": Spec(number.scale_dtype, (rows, groups)),
        }
        if isinstance(number, Integer) and not number.symmetric:
            specs["weight_zeros"] = Spec(torch.uint8, (rows, packed_bytes(groups, number.bits)))
        return specs

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        grid = dict(Packed.of(quantized).parts)
        # Flat, under the float tensor's name: a stock loader then fails on the shape, and cannot invent weights.
        return {"weight": grid.pop("codes").flatten()} | {f"weight_{name}": part for name, part in grid.items()}

    def unpack(self, layer: Layer, number: Format, parts: Parts) -> Quantized:
        grid = {part.removeprefix("weight_"): parts(part) for part in self.specs(layer, number) if part != "weight"}
        return Packed(number, layer.columns, {"codes": parts("weight").view(layer.rows, -1), **grid}).unpack()

    def describe(self, formats: Mapping[str, Format], layers: Mapping[str, Layer]) -> dict[str, Any]:
        schemes = [
            {"type": number.name, **{key: getattr(number, key) for key in _SETTINGS if hasattr(number, key)}}
            | {"modules": names}
            for number, names in by_format(formats).items()
        ]
        return {"version": LAYOUT_VERSION, "schemes": schemes}

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if config["version"] > LAYOUT_VERSION:
            raise InputError(f"The folder has version {config['version']} of qtool's layout. Upgrade qtool to read it.")
        for scheme in config["schemes"]:
            if layer.name in scheme["modules"]:
                return named_format(scheme["type"], **{key: scheme[key] for key in _SETTINGS if key in scheme})
        return None
