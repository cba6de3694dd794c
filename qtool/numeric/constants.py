"""Caches small constant tensors on each device, since a copy from the host synchronizes with the device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def constants(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Returns `values` as a cached fp32 tensor on `device`. The caller must not modify it."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device)


def on_device(table: Tensor, device: torch.device) -> Tensor:
    """Returns a cached fp32 copy of a small CPU tensor on `device`. The caller must not modify it."""
    return constants(tuple(table.tolist()), device)
