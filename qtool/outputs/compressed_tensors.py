"""compressed-tensors: `pack-quantized` integers and `float-quantized` FP8, for transformers and vLLM."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.common.libraries import is_older
from qtool.model.layers import Layer
from qtool.model.outline import Outline
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_words, packed_words, unpack_words
from qtool.outputs import stock_loader
from qtool.outputs.layout import PACKED, WIDENED, Layout, Parts, by_format, float_linears
from qtool.storage.checkpoint import Header, Spec


class CompressedTensors(Layout):
    name = "compressed-tensors"
    codes_part = "weight_packed"
    loader_package = "compressed_tensors"
    in_memory: ClassVar = {"transformers": WIDENED, "vLLM": PACKED}
    budget_tables = ("head",)

    def adapted(self, layer: Layer, format: Format) -> Format:
        return replace(format, symmetric=True) if layer.expert and isinstance(format, Integer) else format

    def objection(self, layer: Layer, format: Format) -> str | None:
        if not isinstance(format, Integer) and format.name != "fp8":
            return f"it has no {format.name}"
        if layer.expert and format.name == "fp8" and _strategy(format) != "channel":
            return "transformers takes FP8 experts only with a scale for each channel"
        if layer.transposed:
            return "transformers would give its Conv1D layers random weights"
        return "transformers cannot load a packed embedding" if layer.kind == "embedding" else None

    def model_objection(self, outline: Outline, formats: Mapping[str, Format]) -> str | None:
        if objection := stock_loader.objection(outline.skeleton, formats, self.name):
            return objection
        dense, _ = outline.split_by_expert(formats)
        if len(set(dense.values())) > 1 and _must_unpack_on_load(outline, dense):
            return "transformers must unpack this architecture as it loads, and then takes only one scheme"
        return None

    def installed_loader_fault(self, outline: Outline, formats: Mapping[str, Format]) -> str | None:
        dense, _ = outline.split_by_expert(formats)
        integers = {name: format for name, format in dense.items() if isinstance(format, Integer)}
        if is_older("transformers", "5.27") and stock_loader.initializer_reads(outline.skeleton, list(integers)):
            return "The installed transformers may unpack this architecture too late to open it. 5.27 does not."
        if is_older("compressed-tensors", "0.21") and not all(format.symmetric for format in integers.values()):
            return (
                "With the installed compressed-tensors, transformers may fail on asymmetric integers. 0.21 mends that."
            )
        return None

    def cautions(self, formats: Mapping[str, Format]) -> list[str]:
        if any(format.name == "fp8" and _strategy(format) != "channel" for format in formats.values()):
            return ["vLLM does not read FP8 weights in groups or blocks. For vLLM, use --method fp8-channel."]
        if any(format.bits not in (4, 8) for format in formats.values()):
            return ["Integers of other than 4 and 8 bits load in transformers, and are untried in vLLM."]
        return []

    def specs(self, layer: Layer, format: Format) -> Header:
        grid = format.grid_shape(layer.rows, layer.columns)
        specs = {"weight_scale": Spec(format.scale_dtype, grid)}
        if not isinstance(format, Integer):
            return specs | {"weight": Spec(torch.float8_e4m3fn, (layer.rows, layer.columns))}
        specs["weight_packed"] = Spec(torch.int32, (layer.rows, packed_words(layer.columns, format.bits)))
        specs["weight_shape"] = Spec(torch.int64, (2,))
        if not format.symmetric:
            specs["weight_zero_point"] = Spec(torch.int32, (packed_words(layer.rows, format.bits), grid[1]))
        return specs

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        format, codes, grid = quantized.format, quantized.codes, quantized.grid
        parts = {"weight_scale": grid["scales"]}
        if not isinstance(format, Integer):
            return parts | {"weight": codes.cpu().contiguous().view(torch.float8_e4m3fn)}
        # The layout stores signed values plus half their range, which are our unsigned codes.
        parts |= {"weight_packed": pack_words(codes, format.bits), "weight_shape": torch.tensor(codes.shape)}
        if not format.symmetric:
            parts["weight_zero_point"] = pack_words(grid["zeros"].T, format.bits).T
        return parts

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        grid = {"scales": parts("weight_scale")}
        if not isinstance(format, Integer):
            return Quantized(format, parts("weight").view(torch.uint8), grid)
        if not format.symmetric:
            grid["zeros"] = unpack_words(parts("weight_zero_point").T, format.bits, layer.rows).T
        return Quantized(format, unpack_words(parts("weight_packed"), format.bits, layer.columns), grid)

    def describe(self, formats: Mapping[str, Format], outline: Outline) -> dict[str, Any]:
        from compressed_tensors.quantization import QuantizationConfig

        dense, of_experts = outline.split_by_expert(formats)
        aliases = {alias: dense[name] for name, alias in outline.text_only_names.items() if name in dense}
        schemes = by_format(dense | aliases)
        # Loaders resolve overlapping targets differently, so several schemes get exact, disjoint names.
        alone = len(schemes) == 1 and not of_experts
        groups = [_group(format, ["Linear"] if alone else names) for format, names in schemes.items()]
        # transformers finds the experts' group by a pattern that has the word in it.
        for format, names in by_format(of_experts).items():
            holders = "|".join(dict.fromkeys(outline.layers[name].experts_module.rpartition(".")[2] for name in names))
            groups.append(_group(format, [rf"re:.*\.(?P<experts>{holders})\.\d+\.\w+$"]))
        kinds = {group["format"] for group in groups}
        config = {
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": float_linears(formats, outline),
        }
        QuantizationConfig.model_validate(config)
        return config | {"dequantize": True} if _must_unpack_on_load(outline, dense) else config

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


def _must_unpack_on_load(outline: Outline, dense: Mapping[str, Format]) -> bool:
    """transformers unpacks at the first forward pass unless the config says otherwise. For some that is too late."""
    without_weight = [name for name, format in dense.items() if isinstance(format, Integer)]
    if not without_weight:
        return False
    # An encoder is often called directly, by `generate` or sentence-transformers, which skips the hook that unpacks.
    return not outline.continues_text or stock_loader.initializer_reads(outline.skeleton, without_weight)


def _closeness(layer: Layer, targets: list[str]) -> int:
    """A name beats a pattern, and that a class. 0 is no match."""
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    if layer.name in targets:
        return 3
    return 2 if any(re.match(each, layer.name) for each in patterns) else int("Linear" in targets)


def _strategy(format: Format) -> str:
    return "block" if format.group_rows > 1 else "group" if format.group_size else "channel"


def _group(format: Format, targets: list[str]) -> dict[str, Any]:
    integer, strategy = isinstance(format, Integer), _strategy(format)
    weights: dict[str, Any] = {
        "type": "int" if integer else "float",
        "num_bits": format.bits,
        "symmetric": getattr(format, "symmetric", True),
        "strategy": strategy,
        "dynamic": False,
    }
    if strategy == "group":
        weights["group_size"] = format.group_size
    elif strategy == "block":
        weights["block_structure"] = [format.group_rows, format.group_size]
    return {"targets": targets, "format": "pack-quantized" if integer else "float-quantized", "weights": weights}
