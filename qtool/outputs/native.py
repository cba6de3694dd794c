"""Writes and reads qtool's own layout, for models that no stock loader gets right. `qtool.load` opens it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.structure.outline import Outline
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.packed import Packed, part_specs, with_packed_scales
from qtool.outputs.codec import Parts
from qtool.outputs.layout import Layout, by_format
from qtool.outputs.loader_rules import OWN_LOADING
from qtool.storage.checkpoint import Header, Spec

LAYOUT_VERSION = 1
_SETTINGS = ("group_size", "group_rows", "symmetric")


class Native(Layout[Outline]):
    name = "qtool"
    codes_part = "weight"
    holds_short_groups = True
    loading_code = OWN_LOADING
    loader_package = None
    library_name = None
    budget_embeddings = ("head", "embedding")
    budgets_channels = True

    def stored(self, format: Format) -> Format:
        return with_packed_scales(format, self.dtype)

    def objection(self, layer: Layer, format: Format) -> str | None:
        return "it has no double quantization" if getattr(format, "double_quant", False) else None

    def cautions(self, outline: Outline, formats: Mapping[str, Format]) -> list[str]:
        return ["The result needs `qtool.load`: stock loaders do not open qtool's own layout."]

    def specs(self, layer: Layer, format: Format) -> Header:
        grid = {name: Spec(*spec) for name, spec in part_specs(format, layer.rows, layer.columns).items()}
        codes = Spec(torch.uint8, (grid.pop("codes").nbytes,))
        return {"weight": codes} | {f"weight_{name}": spec for name, spec in grid.items()}

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        grid = dict(Packed.of(quantized).parts)
        # Flat, under the float tensor's name: a stock loader then fails on the shape, and cannot invent weights.
        return {"weight": grid.pop("codes").flatten()} | {f"weight_{name}": part for name, part in grid.items()}

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        return self.packed(layer, format, parts).unpack()

    def packed(self, layer: Layer, format: Format, parts: Parts) -> Packed:
        grid = {name: parts(f"weight_{name}") for name in format.grid_parts}
        return Packed(format, layer.columns, {"codes": parts("weight").view(layer.rows, -1), **grid})

    def describe(self, formats: Mapping[str, Format], outline: Outline) -> dict[str, Any]:
        schemes = []
        for format, names in by_format(formats).items():
            settings = {key: getattr(format, key) for key in _SETTINGS if hasattr(format, key)}
            schemes.append({"type": format.name, **settings, "modules": names})
        return {"version": LAYOUT_VERSION, "schemes": schemes}

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if config["version"] > LAYOUT_VERSION:
            raise InputError(f"The folder has version {config['version']} of qtool's layout. Upgrade qtool to read it.")
        for scheme in config["schemes"]:
            if layer.name in scheme["modules"]:
                return named_format(scheme["type"], **{key: scheme[key] for key in _SETTINGS if key in scheme})
        return None
