"""Computes matrix products and attention by the fastest backend that the device has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtool.common.devices import calibration_dtype, return_freed_memory

_GRAM_PANEL = 256
_GRAM_BLOCK = 64
_DEPTH_AT_ONCE = 2048
"""The inner dimension multiplied at once. oneDNN takes only dense matrices, so this bounds the copies of slices."""
_ROWS_WORTH_BF16 = 1024
_HEIGHT_STEP = 32
_QUERIES_AT_ONCE = 64
_LONGEST_WITH_KEPT_SCORES = 1024
"""The longest sequence for which autograd may keep the quadratic attention scores. torch's kernel keeps none."""


def uses_onednn(device: torch.device) -> bool:
    """True if oneDNN should do fp32 products: MKL ignores AVX-512 on AMD's CPUs, but is faster with AVX2 alone."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and has_avx512 and torch.backends.mkldnn.is_available()


def cpu_path() -> str:
    """Names the instruction set and the library that CPU matrix products use, for the report."""
    library = "oneDNN" if uses_onednn(torch.device("cpu")) else "torch's default products"
    return f"{torch.backends.cpu.get_cpu_capability()}, {library}"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `torch.nn.functional.linear`, through oneDNN where that is faster."""
    plain = input.dtype == weight.dtype == torch.float32 and input.dim() > 1 and weight.dim() == 2 and input.numel()
    differentiated = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, weight, bias))
    if plain and not differentiated and uses_onednn(input.device):
        dense_bias = None if bias is None else bias.contiguous()  # the operator ignores a bias's strides
        return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), dense_bias, "none", [], "")
    if input.dim() == 2 and not differentiated and (rows := with_usual_height(input)) is not input:
        return torch.nn.functional.linear(rows, weight, bias)[: len(input)]
    # On a slice of a batch, such as its last tokens, torch would copy the weight for each row.
    return torch.nn.functional.linear(input.contiguous(), weight, bias)


def with_usual_height(rows: Tensor) -> Tensor:
    """Pads a bf16 matrix with zero rows. oneDNN compiles a kernel for each shape, and each expert's tokens differ."""
    if not (rows.is_cpu and rows.dtype == torch.bfloat16 and len(rows) > _HEIGHT_STEP and len(rows) % _HEIGHT_STEP):
        return rows
    return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _HEIGHT_STEP))


def add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """Computes `total += alpha * left @ right` for fp32 matrices or batches of them, which may be slices."""
    if not uses_onednn(total.device):
        return (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right, alpha=alpha)
    for own_total, own_left, own_right in zip(*map(_matrices, (total, left, right)), strict=True):
        for start in range(0, len(own_right), _DEPTH_AT_ONCE):
            part = slice(start, start + _DEPTH_AT_ONCE)
            own_total.add_(linear(own_left[:, part].contiguous(), own_right[part].T), alpha=alpha)
    return total


def product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` for fp32 matrices or batches of them, which may be slices."""
    if not uses_onednn(left.device):
        return torch.mm(left, right) if left.dim() == 2 else torch.bmm(left, right)
    return add_product(left.new_zeros(*left.shape[:-1], right.shape[-1]), left, right)


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in fp32, but multiplies large matrices in bf16 where the device has that."""
    if calibration_dtype(left.device) != torch.bfloat16 or left.shape[-1] < _ROWS_WORTH_BF16:
        return product(left, right)
    return (left.bfloat16() @ right.bfloat16()).float()


def _matrices(stack: Tensor) -> Sequence[Tensor]:
    return stack.unbind() if stack.dim() == 3 else [stack]


def add_cross(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Computes `total += leftᵀ right`, in bf16 if both are. That is precise enough for a correction term."""
    if left.dtype == right.dtype == torch.bfloat16:
        total += with_usual_height(left).T @ with_usual_height(right)
    else:
        add_product(total, left.T.float(), right.float())


def laid_out_for_sums(rows: Tensor) -> Tensor:
    """Returns a matrix in column-major order if oneDNN will use it, so that Hessian updates need not transpose it."""
    return rows.T.contiguous().T if rows.dtype == torch.float32 and uses_onednn(rows.device) else rows


def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    """Computes scaled dot-product attention, by `bmm` on a CPU in bf16, since torch's kernel ignores AMD's bf16."""
    causal = not args and options.get("is_causal") and options.get("attn_mask") is None and not options.get("dropout_p")
    plain = query.dim() == 4 and query.shape[::2] == key.shape[::2] and key.shape[:3] == value.shape[:3]
    if not (causal and plain and query.dtype == torch.bfloat16 and uses_onednn(query.device)):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **options)
    batch, heads, length, width = query.shape
    differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if differentiated and length > _LONGEST_WITH_KEPT_SCORES:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **options)
    keys = key.flatten(0, 1)
    values = value.flatten(0, 1)
    parts = []
    at_once = 2 * _QUERIES_AT_ONCE if differentiated else _QUERIES_AT_ONCE
    future = query.new_full((at_once, at_once), -torch.inf).triu(1)
    for start in range(0, length, at_once):
        end = min(start + at_once, length)
        queries = (query[:, :, start:end] * (options.get("scale") or width**-0.5)).reshape(len(keys), -1, width)
        scores = torch.bmm(queries, keys[:, :end].mT)
        with torch.no_grad():  # softmax gives a masked score no gradient anyway
            scores.view(-1, end - start, end)[..., start:] += future[: end - start, : end - start]
        part = torch.bmm(scores.softmax(-1), values[:, :end])
        parts.append(part.view(batch, heads, end - start, -1).transpose(1, 2))
    return torch.cat(parts, 1).transpose(1, 2)


_FASTER: dict[Any, Any] = {
    torch.nn.functional.linear: linear,
    torch.nn.functional.scaled_dot_product_attention: attention,
}


class FastProducts(TorchFunctionMode):
    """A torch function mode that routes any model's linear layers and attention to faster CPU implementations."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _FASTER.get(func, func)(*args, **(kwargs or {}))


class Gram:
    """Accumulates XᵀX in fp32 over batches of rows.

    On a CPU, a batch in bf16 is multiplied in bf16, at twice the speed, once it is a small share of the sum. A sum
    that is rounded as a whole is not positive definite, but the errors of many batches average out below the damping.
    CUDA's tensor cores multiply bf16 exactly and return fp32, so they take every batch.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        return_freed_memory(4 * width**2)
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.rows = 0

    def add(self, batch: Tensor) -> None:
        width = len(self._lower)
        rows = batch.reshape(-1, width)
        is_a_small_share = _ROWS_WORTH_BF16 <= len(rows) <= self.rows / 2
        in_bf16 = rows.is_cpu and rows.dtype == torch.bfloat16 and is_a_small_share
        if rows.is_cuda and rows.dtype == torch.bfloat16:
            self._lower += torch.mm(rows.T, rows, out_dtype=torch.float32)
            self.rows += len(rows)
            return
        columns = rows.T.contiguous() if uses_onednn(rows.device) else rows.T
        columns = columns if in_bf16 else columns.float()
        self.rows += len(rows)
        # A wider panel is a faster product, and computes more of the upper triangle.
        panel = _GRAM_PANEL * min(max(width // (8 * _GRAM_PANEL), 1), 4)
        for start in range(0, width, panel):
            end = start + panel
            if in_bf16:
                self._lower[start:, start:end] += linear(columns[start:], columns[start:end])
            else:
                add_product(self._lower[start:, start:end], columns[start:], columns[start:end].T)

    def total(self) -> Tensor:
        """Returns the full symmetric XᵀX. It is mirrored in place, so nothing may be added afterwards."""
        whole = self._lower
        for start in range(0, len(whole), _GRAM_PANEL):
            here = slice(start, start + _GRAM_PANEL)
            later = slice(start + _GRAM_PANEL, None)
            whole[here, here] = whole[here, here].tril() + whole[here, here].tril(-1).T
            whole[here, later] = whole[later, here].T
        return whole


class BlockGram:
    """Accumulates only the diagonal blocks of XᵀX, as a stack. The last block is padded with zeros."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._width = width
        self._blocks = torch.zeros(
            -(-width // _GRAM_BLOCK), _GRAM_BLOCK, _GRAM_BLOCK, dtype=torch.float32, device=device
        )
        self.rows = 0

    def add(self, batch: Tensor) -> None:
        rows = batch.reshape(-1, self._width).float()
        if self._width % _GRAM_BLOCK:
            rows = torch.nn.functional.pad(rows, (0, -self._width % _GRAM_BLOCK))
        parts = rows.unflatten(1, (-1, _GRAM_BLOCK)).transpose(0, 1)
        self._blocks.baddbmm_(parts.mT, parts)
        self.rows += len(rows)

    def total(self) -> Tensor:
        return self._blocks
