"""Small tables of numbers, kept on each device, since a copy from the host waits for the device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def constants(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """In fp32, and not to be changed."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device)


def on_device(table: Tensor, device: torch.device) -> Tensor:
    """The same, from a tensor on the host."""
    return constants(tuple(table.tolist()), device)
