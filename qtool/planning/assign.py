"""Gives each layer its number format, or the reason that it stays float."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from qtool.common.errors import InputError, abridged, suggestion
from qtool.common.patterns import PatternSet, matches
from qtool.model.layers import Layer, fused_sets
from qtool.numeric.catalog import GGML_FORMATS, INPUT_FORMATS, named_format
from qtool.numeric.format import GROUP_SIZES, Format
from qtool.numeric.server_floats import FP8_TENSOR
from qtool.outputs.request import Scope
from qtool.schema.recipe import FIXED_GROUP_SIZES, Recipe, Scheme

_NF4_GROUP_SIZES = (64, 32)  # bitsandbytes' own default comes first
_BLOCK = 128
_KINDS = {"linear": "a linear layer", "embedding": "an embedding", "head": "the output head"}


@dataclass
class Assignment:
    formats: dict[str, Format] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    chosen_sizes: set[str] = field(default_factory=set)
    """The layers whose group size the user chose."""
    notes: list[str] = field(default_factory=list)


def assign(layers: Mapping[str, Layer], recipe: Recipe, keys: Collection[str], scope: Scope) -> Assignment:
    """Assigns each layer a number format by the recipe. `keys` are all the model's tensors."""
    _check_patterns(recipe, keys)
    result = Assignment()
    schemes: dict[str, Scheme] = {}
    rules = recipe.rules_for(layer.weight_key for layer in layers.values())
    for name, layer in layers.items():
        if reason := _why_float(layer, recipe, scope):
            result.reasons[name] = reason
        else:
            schemes[name] = rules.get(layer.weight_key, recipe).scheme
    _unite_fused_sets(fused_sets(layers, scope.fused), schemes, result)
    if not schemes:
        causes = abridged(dict.fromkeys(result.reasons.values())) or "it has no layer of a kind that qtool quantizes"
        raise InputError(f"Nothing would be quantized ({causes}). Skip less, or use another method.")
    result.chosen_sizes = {name for name, scheme in schemes.items() if scheme.group_size}
    unsized = (name for name, scheme in schemes.items() if scheme.grouping == "group" and not scheme.group_size)
    open_sized = [name for name in unsized if schemes[name].type not in FIXED_GROUP_SIZES]
    sizes = _NF4_GROUP_SIZES if any(schemes[name].type == "nf4" for name in open_sized) else scope.group_sizes
    widths = {scope.grouped_width(layers[name]) for name in open_sized}
    size = next((size for size in sizes if all(width % size == 0 for width in widths)), sizes[-1])
    if size != sizes[0]:
        odd = abridged(str(width) for width in sorted(widths) if width % sizes[0])
        result.notes.append(f"Groups are {size} wide, since {sizes[0]} does not divide a width of {odd}.")
    result.formats = {name: scheme_format(scheme, size) for name, scheme in schemes.items()}
    return result


def _check_patterns(recipe: Recipe, keys: Collection[str]) -> None:
    patterns = PatternSet(recipe.patterns)
    used = {pattern for key in keys for pattern in patterns.matching(key)} if recipe.patterns else set()
    for pattern in recipe.patterns:
        if pattern not in used:
            span = pattern.count(".") + 1
            runs = {".".join(parts[i : i + span]) for parts in (k.split(".") for k in keys) for i in range(len(parts))}
            hint = suggestion(pattern.lower(), sorted(runs)) or " `qtool plan` lists the names."
            raise InputError(f"The pattern '{pattern}' matches no module of the model.{hint}")


def _why_float(layer: Layer, recipe: Recipe, scope: Scope) -> str | None:
    if layer.kind not in scope.kinds:
        return f"{_KINDS[layer.kind]}, kept by the recipe"
    for pattern in recipe.skip:
        if matches(pattern, layer.weight_key):
            return f"skipped by '{pattern}'"
    return scope.barred.get(layer.name)


def _unite_fused_sets(sets: list[list[str]], schemes: dict[str, Scheme], result: Assignment) -> None:
    raised = []
    for members in sets:
        if left := next((name for name in members if name not in schemes), None):
            for name in (name for name in members if schemes.pop(name, None)):
                result.reasons[name] = f"vLLM fuses it with {left.rpartition('.')[2]}, which stays float"
        elif any(schemes[name] is not schemes[members[0]] for name in members):
            finest = max((schemes[name] for name in members), key=_fineness)
            raised += [name for name in members if schemes[name] != finest]
            schemes.update(dict.fromkeys(members, finest))
    if raised:
        result.notes.append(f"vLLM fuses layers, so these take their set's finest scheme: {abridged(raised)}.")


def _fineness(scheme: Scheme) -> tuple[int, bool, int]:
    format = scheme_format(scheme)
    return format.bits, scheme.grouping == "group", -(format.group_size or 0)


@cache
def scheme_format(scheme: Scheme, default_size: int = GROUP_SIZES[0]) -> Format:
    grouping: dict[str, dict[str, Any]] = {
        "group": {"group_size": scheme.group_size or FIXED_GROUP_SIZES.get(scheme.type, default_size)},
        "channel": {},
        "block": {"group_size": _BLOCK, "group_rows": _BLOCK},
    }
    switches = {name: True for name in ("symmetric", "double_quant") if getattr(scheme, name)}
    inputs = INPUT_FORMATS[scheme.inputs] if scheme.inputs else None
    if scheme.type in GGML_FORMATS:
        return replace(GGML_FORMATS[scheme.type], inputs=inputs)
    if scheme.grouping == "tensor":
        return replace(FP8_TENSOR, inputs=inputs)
    return named_format(scheme.type, **grouping[scheme.grouping], **switches, inputs=inputs)
