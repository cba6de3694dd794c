"""Matrix products by the fastest route that the device has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtool.common.devices import return_freed_memory

_GRAM_PANEL = 256
_QUERIES_AT_ONCE = 64


def uses_onednn(device: torch.device) -> bool:
    """On x86, torch sends fp32 products to MKL, which on AMD's CPUs is about half as fast as oneDNN."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and has_avx and torch.backends.mkldnn.is_available()


def cpu_path() -> str:
    """The instructions and the library that this machine's products use, for the report."""
    library = "oneDNN" if uses_onednn(torch.device("cpu")) else "torch's default products"
    return f"{torch.backends.cpu.get_cpu_capability()}, {library}"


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


def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    """`scaled_dot_product_attention`. torch's CPU kernel makes no use of bf16 instructions on AMD; `bmm` does."""
    causal = not args and options.get("is_causal") and options.get("attn_mask") is None and not options.get("dropout_p")
    plain = query.dim() == 4 and query.shape[::2] == key.shape[::2] and key.shape[:3] == value.shape[:3]
    differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if not (causal and plain and query.dtype == torch.bfloat16 and uses_onednn(query.device)) or differentiated:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **options)
    batch, heads, length, width = query.shape
    keys, values = key.flatten(0, 1), value.flatten(0, 1)
    future = query.new_full((_QUERIES_AT_ONCE, _QUERIES_AT_ONCE), -torch.inf).triu(1)
    output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
    for start in range(0, length, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, length)
        queries = (query[:, :, start:end] * (options.get("scale") or width**-0.5)).reshape(len(keys), -1, width)
        scores = torch.bmm(queries, keys[:, :end].mT)
        scores.view(-1, end - start, end)[..., start:] += future[: end - start, : end - start]
        output[:, :, start:end] = torch.bmm(scores.softmax(-1), values[:, :end]).view(batch, heads, end - start, -1)
    return output


_FASTER: dict[Any, Any] = {
    torch.nn.functional.linear: linear,
    torch.nn.functional.scaled_dot_product_attention: attention,
}


class FastProducts(TorchFunctionMode):
    """Sends the linear layers and the attention of any model by the routes above."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _FASTER.get(func, func)(*args, **(kwargs or {}))


class Gram:
    """XᵀX, summed over batches of rows. Always in fp32: one rounded to bf16 is not positive definite."""

    def __init__(self, width: int, device: torch.device) -> None:
        return_freed_memory(4 * width**2)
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
        """Mirrored in place, so nothing may be added afterwards."""
        whole = self._lower
        for start in range(0, len(whole), _GRAM_PANEL):
            here, later = slice(start, start + _GRAM_PANEL), slice(start + _GRAM_PANEL, None)
            whole[here, here] = whole[here, here].tril() + whole[here, here].tril(-1).T
            whole[here, later] = whole[later, here].T
        return whole
