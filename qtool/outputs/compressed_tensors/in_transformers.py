"""Predicts whether and how transformers loads a compressed-tensors folder."""

from collections.abc import Mapping

from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.numeric.server_floats import Microscaled, Nvfp4
from qtool.outputs import stock_loader
from qtool.outputs.compressed_tensors.schemes import container, strategy
from qtool.outputs.loader import Loader

_QUANT_METHOD = "compressed-tensors"


def objection(outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
    """Returns why transformers cannot load the folder, or None. It silently misreads many schemes of MoE experts."""
    if any(outline.layers[name].kind == "embedding" for name in formats):
        return "transformers cannot load a packed embedding"
    if why := stock_loader.objection(outline, formats, _QUANT_METHOD):
        return why
    for format in stacked_formats(outline, formats):
        is_plain_fp8 = format.name == "fp8" and strategy(format) == "channel"
        if not (is_plain_fp8 or container(format) in ("pack-quantized", "mxfp4-pack-quantized")):
            return f"transformers would misread experts in {format.name}, {format.grouping}"
    return None


def must_unpack_on_load(outline: Skeleton, formats: Mapping[str, Format]) -> bool:
    """Returns whether transformers must dequantize on load, as its default, the first forward pass, is too late."""
    dense, _ = outline.split_by_expert(formats)
    # An encoder is often called directly, by `generate` or sentence-transformers, which skips the hook that unpacks.
    if not outline.continues_text:
        return any(format.name != "fp8" for format in dense.values())
    without_weight = [name for name, format in dense.items() if "pack" in container(format)]
    return bool(without_weight) and stock_loader.initializer_reads(outline, without_weight)


def needs_bfloat16(formats: Mapping[str, Format]) -> bool:
    return any(isinstance(format, Nvfp4 | Microscaled) for format in formats.values())


def loader(outline: Skeleton, formats: Mapping[str, Format], *, kv_cache: bool) -> Loader:
    claims = [("opens it in bfloat16 only" if needs_bfloat16(formats) else "opens it", True)]
    rounds = kv_cache or any(format.inputs for format in formats.values())
    if rounds and must_unpack_on_load(outline, formats):
        claims.append(("leaves this architecture's inputs and cache float", False))
    elif any(format.inputs for format in stacked_formats(outline, formats)):
        claims.append(("leaves the experts' inputs float", False))
    return Loader(claims)


def stacked_formats(outline: Skeleton, formats: Mapping[str, Format]) -> set[Format]:
    """Returns the formats of the MoE experts that transformers dequantizes into stacked tensors as it loads."""
    is_plain = stock_loader.has_plain_experts(outline, _QUANT_METHOD)
    return set() if is_plain else set(outline.split_by_expert(formats)[1].values())
