"""Converts between number formats and the config groups of a compressed-tensors `quantization_config`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qtool.numeric.catalog import INPUT_FORMATS, named_format
from qtool.numeric.format import Format
from qtool.numeric.integer import Integer
from qtool.numeric.server_floats import FP8_TENSOR, TensorFloat
from qtool.storage.decoders.compressed_tensors import UNSUPPORTED_KEYS

Arguments = dict[str, Any]

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FP4 = _FP8 | {"num_bits": 4}
_BLOCK_SCALED: dict[str, Arguments] = {
    "nvfp4": _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "mxfp8": _FP8 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}
_INPUTS: dict[str, Arguments] = {
    "int8-token": _FP8 | {"type": "int", "strategy": "token", "dynamic": True},
    "fp8-token": _FP8 | {"strategy": "token", "dynamic": True},
    "fp8-group": _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    "fp8-static": _FP8 | {"strategy": "tensor", "dynamic": False},
    "nvfp4": _BLOCK_SCALED["nvfp4"] | {"dynamic": "local"},
    "mxfp4": _BLOCK_SCALED["mxfp4"] | {"dynamic": True},
    "mxfp8": _BLOCK_SCALED["mxfp8"] | {"dynamic": True},
}
FP8_CACHE = _INPUTS["fp8-static"]
_CONTAINERS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "fp8": "float-quantized",
}
_PAIRS = {
    ("int8", "channel"): (None, "int8-token"),
    ("int4", "channel"): (None, "int8-token"),
    ("int4", "group"): (None, "int8-token"),
    ("fp8", "channel"): (None, "fp8-token", "fp8-static"),
    ("fp8", "tensor"): (None, "fp8-token", "fp8-static"),
    ("fp8", "block"): (None, "fp8-group"),
    ("nvfp4", "group"): (None, "nvfp4"),
    ("mxfp4", "group"): ("mxfp4",),
    ("mxfp8", "group"): ("mxfp8",),
}
"""The activation formats that servers accept with each weight format. Any other needs float activations."""


def strategy(format: Format) -> str:
    if isinstance(format, TensorFloat):
        return "tensor"
    return "block" if format.group_rows > 1 else "group" if format.group_size else "channel"


def container(format: Format) -> str:
    """Returns compressed-tensors' name for the way a format's codes are stored, such as "pack-quantized"."""
    if isinstance(format, Integer):
        return "int-quantized" if format.inputs and format.bits == 8 else "pack-quantized"
    return _CONTAINERS[format.name]


def objection(format: Format) -> str | None:
    if not isinstance(format, Integer) and format.name not in _CONTAINERS:
        return f"it has no {format.name}"
    taken = _PAIRS.get((format.name, strategy(format)), (None,))
    if (format.inputs.name if format.inputs else None) not in taken:
        choices = " or ".join(each or "none" for each in taken)
        return f"servers take {format.name} weights, {format.grouping}, only with `inputs` of {choices}"
    if format.inputs and not getattr(format, "symmetric", True):
        return "servers take quantized inputs only with `symmetric` weights"
    return None


def group(format: Format, targets: list[str]) -> dict[str, Any]:
    kind = strategy(format)
    weights: Arguments = {
        "type": "int" if isinstance(format, Integer) else "float",
        "num_bits": format.bits,
        "symmetric": getattr(format, "symmetric", True),
        "strategy": kind,
        "dynamic": False,
    }
    if kind == "group":
        weights["group_size"] = format.group_size
    elif kind == "block":
        weights["block_structure"] = [format.group_rows, format.group_size]
    weights |= _BLOCK_SCALED.get(format.name, {})
    described = {"targets": targets, "format": container(format), "weights": weights}
    return described | {"input_activations": _INPUTS[format.inputs.name]} if format.inputs else described


def format_of(group: Mapping[str, Any]) -> Format:
    """Returns the number format that a config group describes. The config must have passed `unreadable`."""
    weights = group["weights"]
    inputs_name = _named(group.get("input_activations"), _INPUTS)
    inputs = INPUT_FORMATS[inputs_name] if inputs_name else None
    rows, columns = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0) or None)
    if block_scaled := _named(weights, _BLOCK_SCALED):
        return named_format(block_scaled, inputs=inputs)
    if weights["type"] == "int":
        name = f"int{weights['num_bits']}"
        return named_format(name, group_size=columns, symmetric=weights["symmetric"], inputs=inputs)
    if weights.get("strategy") == "tensor":
        return replace(FP8_TENSOR, inputs=inputs)
    return named_format("fp8", group_size=columns, group_rows=rows, inputs=inputs)


def unreadable(config: Mapping[str, Any]) -> str | None:
    if key := next(filter(config.get, UNSUPPORTED_KEYS), None):
        return f"a {key}"
    if config.get("kv_cache_scheme") and not _named(config["kv_cache_scheme"], {"fp8": FP8_CACHE}):
        return "a kv_cache_scheme other than FP8 with one scale"
    for each in config["config_groups"].values():
        weights = each["weights"]
        inputs = each.get("input_activations")
        if each.get("output_activations") or (inputs and not _named(inputs, _INPUTS)):
            return "quantized activations of another kind"
        if weights.get("actorder") in ("group", "dynamic", True):
            return "groups in activation order (g_idx)"
        is_fp8 = (weights["type"], weights["num_bits"]) == ("float", 8)
        strategies = ("group", "channel", "block", "tensor") if is_fp8 else ("group", "channel")
        if not _named(weights, _BLOCK_SCALED) and weights.get("strategy", "group") not in strategies:
            return f"the {weights['strategy']} strategy"
        if not (is_fp8 or weights["type"] == "int" or _named(weights, _BLOCK_SCALED)):
            return f"{weights['type']} weights of {weights['num_bits']} bits"
        is_unpacked = (each.get("format") or config.get("format")) == "int-quantized"
        if is_unpacked and not (inputs and weights["num_bits"] == 8):
            return "integers that are not packed"
    return None


def _named(given: Mapping[str, Any] | None, known: Mapping[str, Arguments]) -> str | None:
    """Returns the name of the known scheme whose every setting `given` has, or None."""
    matching = (name for name, wanted in known.items() if given and wanted.items() <= given.items())
    return next(matching, None)
