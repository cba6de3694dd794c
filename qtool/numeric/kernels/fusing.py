"""Dispatches to the compiled kernels. They are imported on first use, since their compilers are slow to load."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qtool.common.errors import first_line, raise_if_out_of_memory
from qtool.common.progress import announce

_PANEL_KERNELS = ("round_levels", "round_runs")
"""GPTQ's kernels. They add in another order than the CPU's, so a few rows may break a near tie differently."""
_UNEQUAL_SHARE = 0.02
_is_sound: dict[tuple[object, ...], bool] = {}
"""Whether each Triton kernel matched its twin, by kernel, device and arguments, as each variant is compiled apart."""


def is_fused(tensor: Tensor) -> bool:
    """True if a compiled CPU kernel handles this tensor instead of the torch code."""
    return tensor.is_cpu and tensor.dtype == torch.float32


def fused(kernel: str, result: Tensor, *arguments: object, module: str = "on_cpu") -> Tensor:
    """Runs the named CPU kernel, which fills `result`, and returns that."""
    from qtool.numeric.kernels import on_cpu

    on_cpu.launch(getattr(import_module(f"qtool.numeric.kernels.{module}"), kernel), *arguments, result)
    return result


def on_the_cpu(kernel: str, module: str, *arguments: Any) -> tuple[Tensor, ...]:
    """Runs one of GPTQ's CPU kernels on tensors of any device. Returns the first three, which it overwrites."""
    from qtool.numeric.kernels import on_cpu

    local = [each.cpu() if isinstance(each, Tensor) else each for each in arguments]
    compiled = getattr(import_module(f"qtool.numeric.kernels.{module}"), kernel)
    on_cpu.launch(compiled, *(each.start if isinstance(each, range) else each for each in local))
    return tuple(output.copy_(result) for output, result in zip(arguments[:3], local, strict=False))


def on_a_gpu(kernel: str, twin: Callable[..., Any], *arguments: Any, outputs: int = 1) -> Any:
    """Runs a Triton kernel if it can, and otherwise its equivalent `twin`. Both may overwrite `outputs` arguments.

    On its first call a kernel must agree with its twin, or it is not used again.
    """
    if not takes_triton(arguments[0]):
        return twin(*arguments)
    key = kernel, arguments[0].device, *map(_variant, arguments)
    if key in _is_sound:
        return _by_triton(kernel, *arguments) if _is_sound[key] else twin(*arguments)
    untouched = [each.clone() for each in arguments[:outputs]]
    expected = twin(*arguments)
    try:
        found = _by_triton(kernel, *untouched, *arguments[outputs:])
        agree = _nearly_equal if kernel in _PANEL_KERNELS else torch.equal
        fault = None if all(map(agree, tree_leaves(found), tree_leaves(expected))) else "its result is wrong"
    except Exception as error:  # no Triton, no C compiler for it, or a GPU that it does not know
        raise_if_out_of_memory(error)
        fault = first_line(error)[:160]
    _is_sound[key] = fault is None
    if fault:
        announce(f"The Triton kernel {kernel} is not used ({fault}). The result is the same, but takes longer.")
    return expected


def has_passed(kernel: str, device: torch.device) -> bool:
    """True if some variant of a Triton kernel has matched its twin on this device."""
    place = torch.empty(0, device=device).device  # with its index
    return any(is_sound for key, is_sound in _is_sound.items() if key[:2] == (kernel, place))


def _nearly_equal(found: Tensor, expected: Tensor) -> bool:
    return int((found != expected).sum()) <= _UNEQUAL_SHARE * found.numel()


def _variant(argument: Any) -> object:
    """Returns what a kernel may be specialised on: a setting such as the bits, or a tensor's dtype and width."""
    if isinstance(argument, range):
        return len(argument)
    return (argument.dtype, argument.shape[-1:]) if isinstance(argument, Tensor) else argument


def takes_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.numel() > 0 and os.environ.get("QTOOL_TRITON") != "0"


def _by_triton(kernel: str, first: Tensor, *others: Any) -> Any:
    module = import_module(f"qtool.numeric.kernels.{'gptq_in_triton' if kernel in _PANEL_KERNELS else 'in_triton'}")
    with torch.cuda.device_of(first):  # Triton launches on the current GPU, wherever its tensors are
        return getattr(module, kernel)(first, *others)


def peaks_of(groups: Tensor) -> Tensor:
    """Returns the absmax of each group in a tensor of [rows, groups, width]."""
    return (
        fused("find_peaks", groups.new_empty(groups.shape[:2]), groups) if is_fused(groups) else groups.abs().amax(-1)
    )


def ranges_of(groups: Tensor) -> Tensor:
    """Returns the minimum and the maximum of each group and zero, as [2, rows, groups]."""
    if is_fused(groups):
        return fused("find_ranges", groups.new_empty(2, *groups.shape[:2]), groups)
    low, high = groups.aminmax(dim=-1)
    return torch.stack([low.clamp_(max=0), high.clamp_(min=0)])
