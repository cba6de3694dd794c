"""Measures how far a quantized module's outputs are from the float module's."""

import math
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.errors import InputError, QtoolWarning, abridged
from qtool.evaluation.diagnosis import rounding_errors
from qtool.model.block import float_leaves
from qtool.model.folds import without_gains
from qtool.model.layers import find_layers
from qtool.model.plain import as_call, check_module, running
from qtool.numeric.sampling import spread
from qtool.runtime.weight import PackedWeight

_ROUNDING_ALLOWANCE = 4
"""How many times the RTN error a weight may move, by clipping and scaling, before it counts as another model's."""
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Difference:
    mse: float
    max_abs: float


@dataclass(frozen=True)
class Comparison(Difference):
    by_submodule: dict[str, Difference]
    """The output error of each submodule that both modules have, in the order in which they finish."""
    same_weights: bool


def compare(float_module: nn.Module, quantized_module: nn.Module, inputs: Any) -> Comparison:
    """Compares the outputs of two modules in eval mode. `inputs` is a tensor, or a tuple or dict of arguments."""
    check_module(float_module, "float_module")
    check_module(quantized_module, "quantized_module")
    expected, found = (_outputs(module, inputs) for module in (float_module, quantized_module))
    if not expected.get(""):
        raise InputError("The module returns no float tensors, so there is nothing to compare.")
    if not _same_shapes(expected[""], found.get("", [])):
        raise InputError("The two modules give outputs of different shapes. Compare a module with its own copy.")
    rescaled = getattr(quantized_module, "_qtool_rescaled", False)
    if mismatched := _mismatched_weights(float_module, quantized_module, rescaled):
        warnings.warn(
            f"The two modules do not come from the same weights ({abridged(mismatched)}), so the difference between "
            "them is not quantization error. Quantize the very module that you compare with.",
            QtoolWarning,
            stacklevel=2,
        )
    overall = _difference(expected.pop(""), found[""], rescaled=False)
    shared = [name for name, outputs in expected.items() if outputs and _same_shapes(outputs, found.get(name, []))]
    by_submodule = {name: _difference(expected[name], found[name], rescaled) for name in shared}
    return Comparison(overall.mse, overall.max_abs, by_submodule, not mismatched)


def _outputs(module: nn.Module, inputs: Any) -> dict[str, list[Tensor]]:
    outputs: dict[str, list[Tensor]] = {}

    def keep(name: str, part: nn.Module, args: Any, output: Any) -> None:
        floats = [tensor for tensor in float_leaves(output) if tensor.numel()]
        if any(tensor.is_meta for tensor in floats):
            raise InputError("A module on meta has no values to compare. Compare real ones.")
        outputs.setdefault(name, []).extend(tensor.to("cpu", torch.float32, copy=True) for tensor in floats)

    with ExitStack() as hooks, running(module, "`inputs`"):
        for name, part in module.named_modules():
            hooks.enter_context(part.register_forward_hook(partial(keep, name)))
        call = as_call(inputs, module).copy()
        module(*call.args, **call.kwargs)
    return outputs


def _same_shapes(expected: list[Tensor], found: list[Tensor]) -> bool:
    return [tensor.shape for tensor in expected] == [tensor.shape for tensor in found]


def _difference(expected: list[Tensor], found: list[Tensor], rescaled: bool) -> Difference:
    gaps = []
    for target, output in zip(expected, found, strict=True):
        if rescaled and target.dim() > 1 and target.numel() > target.shape[-1]:
            output = without_gains(target.flatten(0, -2), output.flatten(0, -2)).view_as(target)
        gaps.append((output - target).where(output != target, 0).flatten())  # equal infinities are no error
    gap = torch.cat(gaps).double()
    return Difference(float(gap.square().mean()), float(gap.abs().max()))


@torch.no_grad()
def _mismatched_weights(float_module: nn.Module, quantized_module: nn.Module, rescaled: bool) -> list[str]:
    layers = find_layers(float_module)
    parameters = dict(float_module.named_parameters())
    gaps = {}
    for name, part in quantized_module.named_modules():
        if isinstance(part, PackedWeight):
            layer = layers.get(name if name in layers else name.rpartition(".")[0])
            weight = layer.oriented(float_module.get_submodule(layer.name).get_parameter("weight")) if layer else None
            gaps[name or "weight"] = _gaps(weight, part)
    # A fine layer may have been moved to make up for a coarse one.
    coarsest = max((plain for _, plain in gaps.values()), default=0)
    limit = min(_ROUNDING_ALLOWANCE * coarsest + 0.01, 0.6)
    mismatched = [name for name, (found, _) in gaps.items() if not found <= limit]
    # Scaling moves norms and biases too. A folder does not say whether it was scaled, so only matrices are held equal.
    for key, parameter in quantized_module.named_parameters():
        if key in parameters and not rescaled and (parameter.dim() > 1 or hasattr(quantized_module, "qtool_tensors")):
            twin = parameters[key].cpu().float()
            if twin.shape != parameter.shape or (twin - parameter.cpu().float()).norm() > 0.01 * twin.norm():
                mismatched.append(key)
    return mismatched


def _gaps(weight: Tensor | None, part: PackedWeight) -> tuple[float, float]:
    packed = part.packed
    if weight is None or weight.shape != (packed.rows, packed.columns):
        return math.inf, 0
    rows = spread(packed.rows, _SAMPLED_ROWS)
    return rounding_errors(weight[rows].cpu(), packed.decode(rows).cpu(), packed.format)
