"""Packs codes of any bit width into a dense little-endian bit stream, row by row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtool.numeric.kernels import fusing

_WORTH_A_KERNEL = 1 << 17
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_AWQ_PLACES = [_AWQ_ORDER.index(output) for output in range(8)]


def packed_bytes(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


def packed_words(columns: int, bits: int) -> int:
    return -(-columns * bits // 32)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs codes into uint8 [rows, ceil(columns * bits / 8)], with the first code in the lowest bits."""
    if _is_worth_a_kernel(codes, bits, codes.shape[1]):
        packed = codes.new_empty(codes.numel() // 8 * bits)
        return fusing.fused("pack_codes", packed, codes.flatten(), (0,) * bits, module="packed_on_cpu").view(
            len(codes), -1
        )
    return fusing.on_a_gpu("pack_bits", _pack_in_torch, codes, bits)


def _is_worth_a_kernel(matrix: Tensor, bits: int, columns: int) -> bool:
    """True for a large CPU matrix whose rows are whole words of eight codes."""
    is_large = matrix.numel() >= _WORTH_A_KERNEL
    return matrix.is_cpu and matrix.dtype == torch.uint8 and is_large and bits <= 8 and columns % 8 == 0


def _pack_in_torch(codes: Tensor, bits: int) -> Tensor:
    values, length = _codes_and_bytes_per_period(bits)
    periods = _in_periods(codes, values)
    if bits == 4 and codes.dtype == torch.uint8:  # the usual case, where whole words are faster than strides
        pairs = periods.clone(memory_format=torch.contiguous_format).view(torch.int16)[..., 0]
        return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)
    packed = codes.new_zeros((*periods.shape[:2], length), dtype=torch.uint8)
    for value, byte, shift in _overlaps(bits):
        packed[..., byte] |= _shifted(periods[..., value], shift).to(torch.uint8)
    return packed.flatten(1)[:, : packed_bytes(codes.shape[1], bits)].contiguous()


def unpack_bits(packed: Tensor, bits: int, columns: int) -> Tensor:
    if _is_worth_a_kernel(packed, bits, columns) and packed.shape[1] == packed_bytes(columns, bits):
        codes = packed.new_empty(len(packed) * columns)
        return fusing.fused("unpack_codes", codes, packed.flatten(), (0,) * bits, module="packed_on_cpu").view(
            -1, columns
        )
    values, length = _codes_and_bytes_per_period(bits)
    periods = _in_periods(packed, length).to(torch.uint8 if bits <= 8 else torch.int16)
    codes = periods.new_zeros((*periods.shape[:2], values))
    for value, byte, shift in _overlaps(bits):
        codes[..., value] |= _shifted(periods[..., byte], -shift)
    return (codes & (2**bits - 1)).flatten(1)[:, :columns]


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Packs codes into int32 [rows, ceil(columns * bits / 32)], with the first code in the lowest bits."""
    return _in_periods(pack_bits(codes, bits), 4).view(torch.int32)[..., 0]


def unpack_words(words: Tensor, bits: int, columns: int) -> Tensor:
    return unpack_bits(words.contiguous().flatten().view(torch.uint8).view(len(words), -1), bits, columns)


def pack_awq(codes: Tensor) -> Tensor:
    """Packs 4-bit codes [outputs, n] into AutoAWQ's int32 [n, outputs / 8]: even outputs first, then odd ones."""
    return pack_words(codes.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4)


def unpack_awq(words: Tensor) -> Tensor:
    codes = unpack_words(words, 4, words.shape[1] * 8)
    return codes.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T.contiguous()


def unpack_llm_awq(words: Tensor) -> Tensor:
    """Unpacks llm-awq's int16 [outputs / 4, inputs] into 4-bit codes [outputs, inputs].

    A row of words holds 64 inputs of each of four outputs in turn. Within 32 inputs, number 8a + 2b + c sits at
    place 8b + 4c + a.
    """
    rows, inputs = words.shape
    codes = unpack_bits(words.contiguous().view(torch.uint8), 4, inputs * 4)
    # row of words, stride, output, half, b, c, a
    return codes.reshape(rows, inputs // 64, 4, 2, 4, 2, 4).permute(0, 2, 1, 3, 6, 4, 5).reshape(rows * 4, inputs)


def _codes_and_bytes_per_period(bits: int) -> tuple[int, int]:
    """Returns the number of codes, and of bytes, after which a code starts on a byte boundary again."""
    common = math.lcm(bits, 8)
    return common // bits, common // 8


def _in_periods(matrix: Tensor, period: int) -> Tensor:
    if matrix.shape[1] % period:
        matrix = pad(matrix, (0, -matrix.shape[1] % period))
    return matrix.reshape(len(matrix), matrix.shape[1] // period, period)


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Yields (code, byte, bit offset of the code in the byte) for each overlap in one period of the bit stream."""
    for value in range(_codes_and_bytes_per_period(bits)[0]):
        for byte in range(value * bits // 8, ((value + 1) * bits - 1) // 8 + 1):
            yield value, byte, value * bits - byte * 8


def _shifted(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left
