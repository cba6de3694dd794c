"""compressed-tensors: `pack-quantized` integers and `float-quantized` FP8, for transformers and vLLM."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_words, packed_words, unpack_words
from qtool.outputs.layout import Layout, Parts, by_format, float_linears
from qtool.storage.checkpoint import Header, Spec


class CompressedTensors(Layout):
    name = "compressed-tensors"
    codes_part = "weight_packed"
    loader_package = "compressed_tensors"

    def adapted(self, layer: Layer, number: Format) -> Format:
        return replace(number, symmetric=True) if layer.expert and isinstance(number, Integer) else number

    def objection(self, layer: Layer, number: Format) -> str | None:
        if not isinstance(number, Integer) and number.name != "fp8":
            return f"it has no {number.name}"
        if layer.expert and number.name == "fp8" and _strategy(number) != "channel":
            return "transformers takes FP8 experts only with a scale for each channel"
        if layer.transposed:
            return "transformers would give its Conv1D layers random weights"
        return "transformers cannot load a packed embedding" if layer.kind == "embedding" else None

    def cautions(self, formats: Mapping[str, Format]) -> list[str]:
        if any(number.name == "fp8" and _strategy(number) == "group" for number in formats.values()):
            return ["vLLM does not read FP8 in groups. For vLLM, use --method fp8-channel or fp8-block."]
        if any(number.bits not in (4, 8) for number in formats.values()):
            return ["Integers of other widths than 4 and 8 bits load in transformers, and are untried in vLLM."]
        return []

    def specs(self, layer: Layer, number: Format) -> Header:
        grid = number.grid_shape(layer.rows, layer.columns)
        specs = {"weight_scale": Spec(number.scale_dtype, grid)}
        if not isinstance(number, Integer):
            return specs | {"weight": Spec(torch.float8_e4m3fn, (layer.rows, layer.columns))}
        specs["weight_packed"] = Spec(torch.int32, (layer.rows, packed_words(layer.columns, number.bits)))
        specs["weight_shape"] = Spec(torch.int64, (2,))
        if not number.symmetric:
            specs["weight_zero_point"] = Spec(torch.int32, (packed_words(layer.rows, number.bits), grid[1]))
        return specs

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        number, codes, grid = quantized.format, quantized.codes, quantized.grid
        parts = {"weight_scale": grid["scales"]}
        if not isinstance(number, Integer):
            return parts | {"weight": codes.cpu().contiguous().view(torch.float8_e4m3fn)}
        # The layout stores signed values plus half their range, which are our unsigned codes.
        parts |= {"weight_packed": pack_words(codes, number.bits), "weight_shape": torch.tensor(codes.shape)}
        if not number.symmetric:
            parts["weight_zero_point"] = pack_words(grid["zeros"].T, number.bits).T
        return parts

    def unpack(self, layer: Layer, number: Format, parts: Parts) -> Quantized:
        grid = {"scales": parts("weight_scale")}
        if not isinstance(number, Integer):
            return Quantized(number, parts("weight").view(torch.uint8), grid)
        if not number.symmetric:
            grid["zeros"] = unpack_words(parts("weight_zero_point").T, number.bits, layer.rows).T
        return Quantized(number, unpack_words(parts("weight_packed"), number.bits, layer.columns), grid)

    def describe(self, formats: Mapping[str, Format], layers: Mapping[str, Layer]) -> dict[str, Any]:
        experts = {name: number for name, number in formats.items() if layers[name].expert}
        schemes = by_format({name: number for name, number in formats.items() if name not in experts})
        # Loaders resolve overlapping targets differently, so several schemes get exact, disjoint names.
        alone = len(schemes) == 1 and not experts
        groups = [_group(number, ["Linear"] if alone else names) for number, names in schemes.items()]
        # transformers finds the experts' group by a pattern that has the word in it.
        for number, names in by_format(experts).items():
            banks = "|".join(dict.fromkeys(layers[name].bank.rpartition(".")[2] for name in names))
            groups.append(_group(number, [rf"re:.*\.(?P<experts>{banks})\.\d+\.\w+$"]))
        kinds = {group["format"] for group in groups}
        return {
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": float_linears(formats, layers),
        }

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        for key in ("kv_cache_scheme", "sparsity_config", "moe_sparsity_config", "transform_config"):
            if config.get(key):
                return f"a {key}"
        for group in config["config_groups"].values():
            if group.get("input_activations") or group.get("output_activations"):
                return "quantized activations"
            if group["weights"].get("actorder") in ("group", "dynamic", True):
                return "groups in activation order (g_idx)"
            if group["weights"].get("strategy", "group") not in ("group", "channel", "block"):
                return f"the {group['weights']['strategy']} strategy"
        return None

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if layer.kind == "embedding" or _closeness(layer, config.get("ignore") or []):
            return None
        group = max(config["config_groups"].values(), key=lambda group: _closeness(layer, group["targets"]))
        if not _closeness(layer, group["targets"]):
            return None
        weights = group["weights"]
        rows, columns = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0) or None)
        if weights["type"] == "float":
            return named_format(f"fp{weights['num_bits']}", group_size=columns, group_rows=rows)
        return named_format(f"int{weights['num_bits']}", group_size=columns, symmetric=weights["symmetric"])


def _closeness(layer: Layer, targets: list[str]) -> int:
    """A name beats a pattern, and that a class. 0 is no match."""
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    if layer.name in targets:
        return 3
    return 2 if any(re.match(each, layer.name) for each in patterns) else int("Linear" in targets)


def _strategy(number: Format) -> str:
    return "block" if number.group_rows > 1 else "group" if number.group_size else "channel"


def _group(number: Format, targets: list[str]) -> dict[str, Any]:
    integer, strategy = isinstance(number, Integer), _strategy(number)
    weights: dict[str, Any] = {
        "type": "int" if integer else "float",
        "num_bits": number.bits,
        "symmetric": getattr(number, "symmetric", True),
        "strategy": strategy,
        "dynamic": False,
    }
    if strategy == "group":
        weights["group_size"] = number.group_size
    elif strategy == "block":
        weights["block_structure"] = [number.group_rows, number.group_size]
    return {"targets": targets, "format": "pack-quantized" if integer else "float-quantized", "weights": weights}
