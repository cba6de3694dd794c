"""Provides a linear layer whose quantized weight stays packed in memory."""

from typing import Any

import torch
from torch import Tensor, nn

from qtool.model.layers import Layer
from qtool.numeric.packed import Packed
from qtool.numeric.packing import pack_bits
from qtool.runtime import int_kernels
from qtool.runtime.block_product import block_product, fits_block_kernel
from qtool.runtime.weight import PackedWeight, Parts

_DECODED_AT_ONCE = 1 << 20
_TOKENS_WORTH_DECODING = 16
"""The token count from which dequantizing for a float matmul beats torch's int8 kernel, made for one token."""


class PackedLinear(PackedWeight, nn.Linear):  # type: ignore[override]
    """A linear layer that uses torch's integer kernels where it can, and otherwise dequantizes a few rows at a time.

    It is an nn.Linear so that libraries such as peft take it for one.
    """

    def __init__(self, packed: Packed, layer: Layer, dtype: torch.dtype, bias: Tensor | None) -> None:
        super().__init__(packed, layer, dtype)
        self.in_features = layer.columns
        self.out_features = layer.rows
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (self.in_features,) or input.device != self.blank.device:
            raise RuntimeError(
                f"Layer '{self.layer.name}' takes {self.in_features} inputs on {self.blank.device}, "
                f"not {list(input.shape)} on {input.device}."
            )
        output = _Product.apply(input, self) if input.requires_grad and torch.is_grad_enabled() else self.product(input)
        bias = self._parameters["bias"]
        return output if bias is None else output + bias.to(output.dtype)

    def become_float(self, weight: Tensor) -> None:
        if self.layer.transposed:  # peft takes its weight for that of an nn.Linear
            super().become_float(weight)
        self._hold({})
        del self.blank
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.register_parameter("weight", nn.Parameter(weight, requires_grad=False))

    def product(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers
        if "planes" not in buffers and "signed" not in buffers:
            return decoded_product(input, self.packed)
        x = input.reshape(-1, self.in_features).to(self.blank.dtype).contiguous()
        if "planes" in buffers:
            output = int_kernels.planes_product(x, buffers["planes"], buffers["grids"], self.format.group_size or 0)
        elif len(x) >= _TOKENS_WORTH_DECODING:
            slabs = buffers["signed"].split(max(1, _DECODED_AT_ONCE // self.in_features))
            unscaled = torch.cat([nn.functional.linear(x.float(), slab.float()) for slab in slabs], 1)
            output = unscaled.mul_(buffers["scales"][:, 0])
        else:
            # The kernel loads aligned vectors, and a view may start anywhere.
            output = torch._weight_int8pack_mm(x.clone(), buffers["signed"], buffers["scales"][:, 0].to(x.dtype))
        return output.view(*input.shape[:-1], self.out_features).to(input.dtype)

    def _arranged(self, parts: Parts) -> Parts:
        if not int_kernels.has_int4_kernel(self.blank.device, self.blank.dtype):
            return parts
        grid = {name: parts[name] for name in self.format.grid_parts}
        if self.blank.is_cpu and int_kernels.fits_int8_kernel(self.format, self.layer.columns):
            return grid | {"signed": (parts["codes"] ^ 128).view(torch.int8)}
        if int_kernels.fits_int4_kernel(self.format, self.layer.rows, self.layer.columns):
            quantized = Packed(self.format, self.layer.columns, parts).unpack()
            planes, grids = int_kernels.to_planes(quantized, self.blank.dtype)
            return grid | {"planes": planes, "grids": grids}
        return parts

    def _portable(self) -> Parts:
        parts = super()._portable()
        if "signed" in parts:
            parts["codes"] = parts.pop("signed").view(torch.uint8) ^ 128
        elif "planes" in parts:
            del parts["grids"]
            codes = int_kernels.from_planes(parts.pop("planes"), self.layer.rows, self.layer.columns)
            parts["codes"] = pack_bits(codes, self.format.bits)
        return parts


class TiedHead(nn.Module):
    """An output head that is tied to a packed embedding and computes from its weight."""

    def __init__(self, table: PackedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self._table = (table,)  # in a tuple, so that the table is not saved a second time
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return self._table[0].weight

    def forward(self, input: Tensor) -> Tensor:
        output = decoded_product(input, self._table[0].packed)
        return output if self.bias is None else output + self.bias


def decoded_product(input: Tensor, packed: Packed) -> Tensor:
    if input.is_meta:
        return input.new_empty(*input.shape[:-1], packed.rows)
    if fits_block_kernel(input, packed):
        return block_product(input, packed)
    step = max(1, _DECODED_AT_ONCE // packed.columns)
    slabs = (packed.decode(slice(start, start + step)) for start in range(0, packed.rows, step))
    # The slabs come in fp32, and a CPU with no 16-bit instructions multiplies that five times as fast.
    x = input.to(torch.promote_types(input.dtype, torch.float32)) if input.is_cpu else input
    return torch.cat([nn.functional.linear(x, slab.to(x.dtype)) for slab in slabs], -1).to(input.dtype)


class _Product(torch.autograd.Function):
    """A packed matmul with its own backward: the kernels have none, and autograd would keep every decoded weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.product(input).clone()  # autograd forbids changing a view in place, as ReLU may

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.layer.decode().to(gradients[0].dtype), None
