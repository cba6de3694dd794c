"""Dispatches to the compiled kernels. They are imported on first use, since their compilers are slow to load."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import first_line, raise_if_out_of_memory
from qtool.common.progress import announce

_is_sound: dict[tuple[object, ...], bool] = {}
"""Whether each Triton kernel matched torch, by kernel, device and arguments, as each variant is compiled apart."""


def is_fused(tensor: Tensor) -> bool:
    """True if a compiled CPU kernel handles this tensor instead of the torch code."""
    return tensor.is_cpu and tensor.dtype == torch.float32


def fused(kernel: str, result: Tensor, *arguments: object, module: str = "on_cpu") -> Tensor:
    """Runs the named CPU kernel, which fills `result`, and returns that."""
    from qtool.numeric.kernels import on_cpu

    on_cpu.launch(getattr(import_module(f"qtool.numeric.kernels.{module}"), kernel), *arguments, result)
    return result


def on_a_gpu(kernel: str, twin: Callable[..., Tensor], first: Tensor, *others: Any) -> Tensor:
    """Runs a Triton kernel if it can, and otherwise its torch equivalent `twin`. Either may overwrite `first`.

    On its first call a kernel must match torch bit for bit, or it is not used again.
    """
    key = kernel, first.device, *map(_variant, (first, *others))
    if not (takes_triton(first) and _is_sound.get(key, True)):
        return twin(first, *others)
    if key in _is_sound:
        return _by_triton(kernel, first, *others)
    untouched = first.clone()
    expected = twin(first, *others)
    try:
        is_equal = torch.equal(_by_triton(kernel, untouched, *others), expected)
        fault = None if is_equal else "its result differs from torch's"
    except Exception as error:  # no Triton, no C compiler for it, or a GPU that it does not know
        raise_if_out_of_memory(error)
        fault = first_line(error)[:160]
    _is_sound[key] = fault is None
    if fault:
        announce(f"The Triton kernel {kernel} is not used ({fault}). The result is the same, but takes longer.")
    return expected


def _variant(argument: Any) -> object:
    """Returns what a kernel may be specialised on: a setting such as the bits, or a tensor's dtype and width."""
    if isinstance(argument, range):
        return len(argument)
    return (argument.dtype, argument.shape[-1:]) if isinstance(argument, Tensor) else argument


def takes_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.numel() > 0 and os.environ.get("QTOOL_TRITON") != "0"


def _by_triton(kernel: str, first: Tensor, *others: Any) -> Tensor:
    from qtool.numeric.kernels import in_triton

    with torch.cuda.device_of(first):  # Triton launches on the current GPU, wherever its tensors are
        return getattr(in_triton, kernel)(first, *others)


def peaks_of(groups: Tensor) -> Tensor:
    """Returns the absmax of each group in a tensor of [rows, groups, width]."""
    return (
        fused("find_peaks", groups.new_empty(groups.shape[:2]), groups) if is_fused(groups) else groups.abs().amax(-1)
    )
