"""Computes x @ W for weights in either AWQ layout. It checks every argument, where a kernel would read garbage."""

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.packing import unpack_llm_awq
from qtool.numeric.tensor import check_floats
from qtool.storage.decoders.awq import read_awq

_ROW_MULTIPLES = {32: 32, 64: 16}
"""The multiple to which llm-awq pads its rows of scales, by group size. For groups from 128 up it is 8."""


def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None = None) -> Tensor:
    """Multiplies `x` [..., inputs] by an AWQ weight in fp32, and returns [..., outputs] in x's dtype.

    An int32 `qweight` is AutoAWQ's layout; an int16 one is llm-awq's, with float zeros that are already scaled.
    """
    _check_arguments(x, {"qweight": qweight, "scales": scales, "qzeros": qzeros}, group_size)
    decode = _autoawq_weight if qweight.dtype == torch.int32 else _llm_awq_weight
    weight = decode(x.shape[-1], qweight, scales, qzeros, group_size)
    product = torch.nn.functional.linear(x.float(), weight).to(x.dtype)
    if not product.is_meta and not product.isfinite().all():
        raise InputError(f"The product is beyond the range of {x.dtype}. Pass `x` in a wider dtype, or scale it down.")
    return product


def _check_arguments(x: Tensor, matrices: dict[str, Tensor], group_size: int | None) -> None:
    check_floats(x, "x")
    if not x.dim():
        raise InputError("`x` must have at least one dimension.")
    for name, matrix in matrices.items():
        if not isinstance(matrix, Tensor) or matrix.dim() != 2 or not matrix.numel():
            raise InputError(f"`{name}` must be a tensor of two dimensions, and not empty.")
        if matrix.device != x.device:
            raise InputError(f"`{name}` is on {matrix.device} and `x` on {x.device}. Move them to one device.")
    if (dtype := matrices["qweight"].dtype) not in (torch.int32, torch.int16):
        raise InputError(f"`qweight` is {dtype}. It must be int32 (AutoAWQ's layout) or int16 (llm-awq's).")
    check_floats(matrices["scales"], "scales")
    if group_size is not None and (type(group_size) is not int or group_size < 1 or x.shape[-1] % group_size):
        raise InputError(f"`group_size` must be a divisor of the {x.shape[-1]} inputs of `x`, not {group_size!r}.")
    if x.shape[-1] != (inputs := matrices["qweight"].shape[0 if dtype == torch.int32 else 1]):
        raise InputError(f"`x` has {x.shape[-1]} inputs in its last dimension, but `qweight` has {inputs}.")


def _autoawq_weight(inputs: int, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> Tensor:
    if qzeros.dtype != torch.int32:
        raise InputError(f"`qzeros` is {qzeros.dtype}. With an int32 `qweight`, it must be int32 too.")
    if inputs % len(scales):
        raise InputError(f"`scales` has {len(scales)} rows, which do not divide the {inputs} inputs into groups.")
    if group_size and group_size * len(scales) != inputs:
        raise InputError(f"`group_size` is {group_size}, but the rows of `scales` mean {inputs // len(scales)}.")
    _check_shape("scales", scales, (len(scales), qweight.shape[1] * 8))
    _check_shape("qzeros", qzeros, (len(scales), qweight.shape[1]))
    return read_awq({"qweight": qweight, "qzeros": qzeros, "scales": scales}).dequantize()


def _llm_awq_weight(inputs: int, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> Tensor:
    check_floats(qzeros, "qzeros")
    if inputs % 64:
        raise InputError(f"An int16 `qweight` needs a multiple of 64 inputs, not {inputs}.")
    _check_shape("scales", scales, (len(scales), len(qweight) * 4))
    _check_shape("qzeros", qzeros, tuple(scales.shape))
    groups = inputs // _llm_awq_group_size(inputs, len(scales), group_size)
    codes = unpack_llm_awq(qweight).float().unflatten(1, (groups, -1))
    return (codes * scales[:groups].T.float()[..., None] + qzeros[:groups].T.float()[..., None]).flatten(1)


def _llm_awq_group_size(inputs: int, rows: int, given: int | None) -> int:
    def padded_rows(size: int) -> int:
        return inputs // size + -(inputs // size) % _ROW_MULTIPLES.get(size, 8)

    if given:
        if rows not in (padded_rows(given), inputs // given):
            raise InputError(f"`group_size` {given} calls for {padded_rows(given)} rows of `scales`, not {rows}.")
        return given
    sizes = [size for size in (*_ROW_MULTIPLES, *range(128, inputs + 1)) if inputs % size == 0]
    fitting = [size for size in sizes if padded_rows(size) == rows]
    if len(fitting) != 1:
        fits = f"fit groups of {' or '.join(map(str, fitting))}" if fitting else "fit no group size that llm-awq writes"
        raise InputError(f"The {rows} rows of `scales` {fits}. Pass `group_size`.")
    return fitting[0]


def _check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise InputError(f"`{name}` is {list(tensor.shape)}, but the other arguments call for {list(expected)}.")
