"""Quantizes any `nn.Module` in memory."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from qtool.common.errors import InputError, QtoolWarning, abridged
from qtool.common.patterns import matches
from qtool.common.validation import validated
from qtool.methods.in_memory import round_module
from qtool.methods.log import Fallback, Log
from qtool.model.block import Block, Call
from qtool.model.layers import Layer, find_layers, qualified
from qtool.model.plain import as_block, as_call, check_module, running
from qtool.numeric.packed import Packed, with_packed_scales
from qtool.numeric.tensor import check_floats
from qtool.outputs.request import Scope
from qtool.planning.assign import assign
from qtool.planning.stages import pipeline_of
from qtool.runtime.replace import forbid_saving, packed_module, tied_head
from qtool.runtime.weight import PackedWeight
from qtool.schema.options import RecipeOptions
from qtool.schema.recipe import Recipe
from qtool.schema.report import TensorEntry


def quantize_module(
    module: nn.Module, method: str = "int4", *, calibration: Iterable[Any] | None = None, **flags: Any
) -> nn.Module:
    """Returns a copy of `module` with packed weights. Flags: `recipe`, `group_size`, `rounding`, `skip`, `seed`.

    The copy's `qtool_tensors` says what became of each parameter. A matrix left float without `skip` gives a warning.
    """
    check_module(module, "module")
    options = validated(RecipeOptions, {"method": method, **flags}, "Bad option")
    recipe = options.resolved_recipe()
    if any(isinstance(part, PackedWeight) for part in module.modules()):
        raise InputError("The module is already quantized. Start from the float one.")
    block = as_block(module)
    layers = find_layers(module, getattr(module, "get_output_embeddings", lambda: None)())
    leaders = _embedding_by_tied_layer(module, layers)
    assignment = assign(layers, recipe, block.tensors, Scope(recipe.layers, _barred(module, layers, leaders)))
    if any(getattr(format, "double_quant", False) for format in assignment.formats.values()):
        raise InputError("Double quantization is for the bitsandbytes layout and `quantize_4bit`. Use nf4.")
    if recipe.kv_cache or any(format.inputs or format.is_for_servers for format in assignment.formats.values()):
        raise InputError(f"{options.method_name} is for a server such as vLLM. Save the model, and use `quantize`.")
    if owned := next((format for format in assignment.formats.values() if format.own_layout), None):
        raise InputError(f"{owned} is for --format {owned.own_layout}. Save the model, and use `quantize`.")
    weights = {name: block.tensors[layers[name].weight_key] for name in assignment.formats}
    formats = {name: with_packed_scales(format, weights[name].dtype) for name, format in assignment.formats.items()}
    for name, weight in weights.items():
        check_floats(weight.float() if weight.dtype.itemsize == 8 else weight, layers[name].weight_key)

    on_meta = {name for name, weight in weights.items() if weight.is_meta}
    real_formats = {name: format for name, format in formats.items() if name not in on_meta}
    pipeline = pipeline_of(recipe)
    calls = _calls(calibration, module, options.method_name) if pipeline.needs_data and not on_meta else []
    with running(module, "the calibration inputs") if calls else nullcontext():
        state, log = round_module(pipeline, block, layers, real_formats, calls, options.seed)
    packed = {name: Packed.of(quantized) for name, quantized in state.rounded.items()}
    for name in on_meta:
        packed[name] = Packed.empty(formats[name], layers[name].rows, layers[name].columns, weights[name].device)

    heads = {name: leader for name, leader in leaders.items() if leader in packed}
    result = _assembled(block, state.block, layers, packed, heads)
    entries = list(_entries(module, layers, packed, assignment.reasons, log))
    vars(result).update(qtool_tensors=entries, _qtool_rescaled=state.rescaled)
    forbid_saving(result)
    _warn_of_surprises(entries, recipe, log)
    return result


def _embedding_by_tied_layer(module: nn.Module, layers: dict[str, Layer]) -> dict[str, str]:
    addresses = {name: id(module.get_submodule(name).weight) for name in layers}
    owners = {addresses[name]: name for name in reversed(layers) if layers[name].kind == "embedding"}
    others = (name for name in layers if layers[name].kind != "embedding")
    return {name: owners[addresses[name]] for name in others if addresses[name] in owners}


def _barred(module: nn.Module, layers: dict[str, Layer], leaders: dict[str, str]) -> dict[str, str]:
    barred = {name: f"tied to {leader}" for name, leader in leaders.items()}
    for name, layer in layers.items():
        if not layer.rows * layer.columns:
            barred[name] = "empty"
        elif getattr(module.get_submodule(name), "max_norm", None) is not None:
            barred[name] = "max_norm rewrites the table on every lookup"
    return barred


def _calls(data: Iterable[Any] | None, module: nn.Module, method: str) -> list[Call]:
    calls = [as_call(inputs, module) for inputs in ([data] if isinstance(data, Tensor | Mapping) else data or ())]
    if not calls:
        raise InputError(f"{method} needs example inputs. Pass `calibration=[inputs, ...]`, or use int4.")
    return calls


def _assembled(
    original: Block, transformed: Block, layers: dict[str, Layer], packed: dict[str, Packed], heads: dict[str, str]
) -> nn.Module:
    module = original.module
    tensors = transformed.tensors

    def own_copy(key: str) -> Tensor | None:
        return tensors[key].to(original.tensors[key].dtype, copy=True) if key in tensors else None

    # Seeding deepcopy's memo swaps each layer wherever it is referred to, and copies none of their float weights.
    swaps: dict[int, Any] = {}
    for name, matrix in packed.items():
        part = module.get_submodule(name)
        layer = layers[name]
        dtype = original.tensors[layer.weight_key].dtype
        swaps[id(part)] = packed_module(part, layer, matrix, dtype, own_copy(qualified(name, "bias")))
    for name, embedding in heads.items():
        head = tied_head(swaps[id(module.get_submodule(embedding))], own_copy(qualified(name, "bias")))
        swaps[id(module.get_submodule(name))] = head
    result = copy.deepcopy(module, swaps)
    for key, tensor in tensors.items():
        owner, _, attribute = key.rpartition(".")
        if tensor is not original.tensors[key] and owner not in packed:
            part = result.get_submodule(owner)
            old = getattr(part, attribute)
            setattr(part, attribute, nn.Parameter(tensor.to(old.dtype), old.requires_grad))
    return result


def _entries(
    module: nn.Module, layers: dict[str, Layer], packed: dict[str, Packed], reasons: dict[str, str], log: Log
) -> Iterator[TensorEntry]:
    layer_of = {layer.weight_key: name for name, layer in layers.items()}
    for key, parameter in module.named_parameters():
        name = layer_of.get(key)
        kind = type(module.get_submodule(key.rpartition(".")[0])).__name__
        scheme = str(packed[name].format) if name in packed else None
        reason = "a norm or a bias" if parameter.dim() < 2 else f"qtool does not quantize this part of a {kind}"
        if name is not None:
            reason = reasons.get(name, "")
        yield TensorEntry(
            name=key,
            shape=list(parameter.shape),
            quantized=bool(scheme),
            scheme=scheme,
            reason=None if scheme else reason,
            note=log.about(name),
        )


def _warn_of_surprises(entries: list[TensorEntry], recipe: Recipe, log: Log) -> None:
    unasked = [e for e in entries if len(e.shape) > 1 and not any(matches(pattern, e.name) for pattern in recipe.skip)]
    if left := [f"{entry.name} ({entry.reason})" for entry in unasked if not entry.quantized]:
        advice = "`qtool_tensors` lists them all; name them in `skip` to silence this."
        warnings.warn(f"Left float: {abridged(left)}. {advice}", QtoolWarning, stacklevel=3)
    for warning in log.warnings(Fallback.UNREACHED):
        warnings.warn(warning, QtoolWarning, stacklevel=3)
