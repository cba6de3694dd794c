"""What transformers makes of a compressed-tensors folder."""

from collections.abc import Mapping

from qtool.common.libraries import is_older
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.numeric.integer import Integer
from qtool.numeric.server_floats import Microscaled, Nvfp4
from qtool.outputs import stock_loader
from qtool.outputs.compressed_tensors.schemes import container, strategy
from qtool.outputs.loader import Loader

_QUANT_METHOD = "compressed-tensors"


def objection(outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
    """Why the folder is not for transformers. Its own code for unpacking experts gets many schemes silently wrong."""
    if any(outline.layers[name].kind == "embedding" for name in formats):
        return "transformers cannot load a packed embedding"
    if why := stock_loader.objection(outline, formats, _QUANT_METHOD):
        return why
    for format in _stacked_formats(outline, formats):
        is_plain_fp8 = format.name == "fp8" and strategy(format) == "channel"
        if not (is_plain_fp8 or container(format) in ("pack-quantized", "mxfp4-pack-quantized")):
            return f"transformers would misread experts in {format.name}, {format.grouping}"
    return None


def stacks_experts(outline: Skeleton, formats: Mapping[str, Format]) -> bool:
    """Whether it opens the folder by unpacking the experts into their stacks."""
    return bool(_stacked_formats(outline, formats)) and not objection(outline, formats)


def dense_objection(outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
    dense, _ = outline.split_by_expert(formats)
    if len(set(dense.values())) > 1 and must_unpack_on_load(outline, dense):
        return "transformers must unpack this architecture as it loads, and then takes only one scheme"
    return None


def must_unpack_on_load(outline: Skeleton, dense: Mapping[str, Format]) -> bool:
    """transformers unpacks at the first forward pass unless the config says otherwise. For some that is too late."""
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
    if rounds and must_unpack_on_load(outline, outline.split_by_expert(formats)[0]):
        claims.append(("leaves this architecture's inputs and cache float", False))
    elif any(format.inputs for format in _stacked_formats(outline, formats)):
        claims.append(("leaves the experts' inputs float", False))
    return Loader(claims)


def installed_fault(outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
    dense, _ = outline.split_by_expert(formats)
    packed = [name for name, format in dense.items() if "pack" in container(format)]
    if is_older("transformers", "5.27") and stock_loader.initializer_reads(outline, packed):
        return "The installed transformers may unpack this architecture too late to open it. 5.27 does not."
    is_asymmetric = any(isinstance(format, Integer) and not format.symmetric for format in dense.values())
    if is_older("compressed-tensors", "0.21") and is_asymmetric:
        return "With the installed compressed-tensors, transformers may fail on asymmetric integers. 0.21 fixes that."
    return None


def _stacked_formats(outline: Skeleton, formats: Mapping[str, Format]) -> set[Format]:
    is_plain = stock_loader.has_plain_experts(outline, _QUANT_METHOD)
    return set() if is_plain else set(outline.split_by_expert(formats)[1].values())
