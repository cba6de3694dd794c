"""A stand-in for an accelerator, which takes the paths of MPS or those of CUDA. The CPU does its arithmetic.

It rejects operations that mix its tensors with the CPU's. It records its operators, and each wait for a result.
Registering a device cannot be undone, so `run` does its work in a process of its own.
"""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from qtool.evaluation import replies

NAME = "standin"
_TAKE_HOST_TENSORS = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_WAIT = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}


@dataclass
class Usage:
    operators: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    """By the line of qtool that waited."""
    dtypes: set = field(default_factory=set)


_usages = [Usage()]


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        wrapper.host = host
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


class _Creating(TorchDispatchMode):
    """Catches the operators that create a tensor on the device, which have no `DeviceTensor` to dispatch on."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _dispatch(operator, args, kwargs):
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_device = any(isinstance(each, DeviceTensor) for each in given)
    name = operator.overloadpacket.__name__
    if name == "copy_":
        writes_device = isinstance(args[0], DeviceTensor)
    else:
        writes_device = kwargs["device"].type == NAME if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        return operator(*args, **kwargs)
    has_host_tensors = any(each.dim() and not isinstance(each, DeviceTensor) for each in given)
    if reads_device and has_host_tensors and (name not in _TAKE_HOST_TENSORS or (name != "copy_" and args[0].is_cpu)):
        raise AssertionError(f"{operator} got tensors of both the device and the CPU")
    _usages[-1].operators[name] += 1
    if name in _WAIT or not writes_device:
        _usages[-1].waits[_line_of_qtool()] += 1
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    if writes_device and kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)
    if not writes_device:
        return result
    _usages[-1].dtypes |= {leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
    wrapped = tree_map_only(torch.Tensor, DeviceTensor, result)
    return return_and_correct_aliasing(operator, args, kwargs, wrapped) if reads_device else wrapped


def _line_of_qtool():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("qtool."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else ""


def run(kind, job, *args, **kwargs):
    """Calls `job` with the stand-in for "mps" or "cuda" as its device. Returns its result and the device's `Usage`."""
    return _process().submit(_run, kind, job, args, kwargs).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _register, [replies.REPLY_TOKENS])


def _register(reply_tokens):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch expects one kind of accelerator
    replies.REPLY_TOKENS = reply_tokens
    _setup_privateuseone_for_python_backend(NAME)


def _run(kind, job, args, kwargs):
    device = torch.device(NAME, 0)
    changes = {"planning.plan.resolve_device": lambda name: device}
    if kind == "cuda":
        changes |= {
            "methods.placement._CPU": device,  # so that rounding stays there, with the CPU's kernels for Triton's
            "planning.memory.device_bytes": lambda device: 80 * 10**9,
            "common.devices.takes_pinned_memory": lambda device: True,
            "common.devices.pinned": lambda tensor, device: tensor.clone(),
        }
    _usages.append(Usage())
    with _Creating(), ExitStack() as patches:
        for name, value in changes.items():
            patches.enter_context(patch(f"qtool.{name}", value))
        return job(*args, **kwargs), _usages[-1]
