"""Predicts how vLLM's tensor parallelism splits a model's layers, and which schemes survive the split."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qtool.model.layers import Layer
from qtool.numeric.format import GROUP_SIZES, Format

if TYPE_CHECKING:
    from qtool.model.structure.skeleton import Skeleton

_COUNTS = (1, 2, 3, 4, 6, 8, 16)
_ROW_PARALLEL = {
    "o_proj",
    "out_proj",
    "dense",
    "wo",
    "down_proj",
    "dense_4h_to_h",
    "fc2",
    "w2",
    "c_proj",
    "output_linear",
}
_REPLICATED = {"q_a_proj", "kv_a_proj_with_mqa"}


def split_inputs(layer: Layer, ranks: int) -> int:
    """Returns how many of a layer's inputs one tensor-parallel rank holds."""
    return layer.columns // ranks if _leaf(layer) in _ROW_PARALLEL else layer.columns


def joined_parts(skeleton: "Skeleton", layer: Layer) -> list[int]:
    """Returns the output size of each part of a fused layer, such as qkv_proj. Any other layer has one part."""
    heads, kv_heads = _heads(skeleton)
    if _leaf(layer) == "qkv_proj":
        return [count * layer.rows // (heads + 2 * kv_heads) for count in (heads, kv_heads, kv_heads)]
    return [layer.rows // 2] * 2 if _leaf(layer) == "gate_up_proj" else [layer.rows]


def fault(skeleton: "Skeleton", formats: Mapping[str, Format], ranks: int) -> str | None:
    """Returns why the model cannot be split over `ranks` GPUs, or None."""
    if why := _heads_fault(skeleton, ranks):
        return why
    faults = (_layer_fault(skeleton, skeleton.layers[name], format, ranks) for name, format in formats.items())
    return next(filter(None, faults), None)


def possible(skeleton: "Skeleton", formats: Mapping[str, Format]) -> list[int]:
    distinct = {name: format for name, format in formats.items() if not skeleton.layers[name].is_repeat}
    return [ranks for ranks in _COUNTS if ranks == 1 or fault(skeleton, distinct, ranks) is None]


def group_sizes(skeleton: "Skeleton", formats: Mapping[str, Format], ranks: int) -> list[int]:
    """Returns the group sizes with which an integer-quantized model could be split over `ranks` GPUs."""
    if _heads_fault(skeleton, ranks) or not all(format.name.startswith("int") for format in formats.values()):
        return []
    widths = {split_inputs(skeleton.layers[name], ranks) for name in formats}
    return [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]


def _heads_fault(skeleton: "Skeleton", ranks: int) -> str | None:
    heads, kv_heads = _heads(skeleton)
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        return f"it has {heads} attention heads, and {kv_heads} for keys and values"
    return None


def _layer_fault(skeleton: "Skeleton", layer: Layer, format: Format, ranks: int) -> str | None:
    if ranks == 1 or layer.kind != "linear" or _leaf(layer) in _REPLICATED:
        return None
    if _leaf(layer) in _ROW_PARALLEL:
        if layer.columns % (ranks * (format.group_size or 1)):
            return f"each GPU would hold {layer.columns / ranks:g} inputs of {layer.name}, which is {format}"
        return None
    parts = min(ranks, _heads(skeleton)[1]) if _leaf(layer) in ("k_proj", "v_proj") else ranks
    cuts = [ranks, *[min(ranks, _heads(skeleton)[1])] * 2] if _leaf(layer) == "qkv_proj" else [parts] * 2
    if any(rows % (cut * format.group_rows) for rows, cut in zip(joined_parts(skeleton, layer), cuts, strict=False)):
        return f"each GPU would hold {layer.rows / parts:g} outputs of {layer.name}, which is {format}"
    return None


def _heads(skeleton: "Skeleton") -> tuple[int, int]:
    settings = skeleton.model.config.get_text_config()
    names = (settings.attribute_map.get(name, name) for name in ("num_attention_heads", "num_key_value_heads"))
    heads, kv_heads = (count if isinstance(count := vars(settings).get(name), int) else 0 for name in names)
    return heads, kv_heads or heads or 1


def _leaf(layer: Layer) -> str:
    return layer.name.rpartition(".")[2]
