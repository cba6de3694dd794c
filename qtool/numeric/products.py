"""Matrix products by the fastest route that the device has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GRAM_PANEL = 256


def uses_onednn(device: torch.device) -> bool:
    """On x86, torch sends fp32 products to MKL, which on AMD's CPUs is about half as fast as oneDNN."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and has_avx and torch.backends.mkldnn.is_available()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    plain = input.dtype == weight.dtype == torch.float32 and input.dim() > 1 and weight.dim() == 2 and input.numel()
    differentiated = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, weight, bias))
    if plain and not differentiated and uses_onednn(input.device):
        dense_bias = None if bias is None else bias.contiguous()  # the operator ignores a bias's strides
        return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), dense_bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


def cross(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right, in fp32. It is a correction and needs no more than bf16's precision, where that is faster."""
    if left.dtype == right.dtype == torch.bfloat16:
        return (left.T @ right).float()
    return linear(left.T.float().contiguous(), right.T.float())


class FastLinear(TorchFunctionMode):
    """Sends the linear layers of any model through `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (linear if func is torch.nn.functional.linear else func)(*args, **(kwargs or {}))


class Gram:
    """XᵀX, summed over batches of rows. Always in fp32: one rounded to bf16 is not positive definite."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.rows = 0

    def add(self, batch: Tensor) -> None:
        width = len(self._lower)
        columns = batch.reshape(-1, width).T.contiguous().float()
        self.rows += columns.shape[1]
        for start in range(0, width, _GRAM_PANEL):
            end = start + _GRAM_PANEL
            self._lower[start:, start:end] += linear(columns[start:], columns[start:end])

    def total(self) -> Tensor:
        lower = self._lower.tril()
        return lower.add_(lower.tril(-1).T)
