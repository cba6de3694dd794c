"""Numba kernels on bit-packed codes of up to 8 bits. Eight codes fill whole bytes, and are handled as one word."""

from typing import Any

import numba
import numpy as np
from numpy import float32, uint64

from qtool.numeric.kernels.on_cpu import Codes, Floats, kernel

_CODES_IN_A_WORD = 8


@numba.njit(inline="always")
def _word(row: Codes, index: int, bytes_in_a_word: tuple[int, ...]) -> Any:
    """Reads a little-endian word. The tuple is as long as a code has bits, so the compiler can unroll the loop."""
    word = uint64(0)
    for place in range(len(bytes_in_a_word)):
        word |= uint64(row[uint64(index * len(bytes_in_a_word) + place)]) << uint64(8 * place)
    return word


@kernel
def pack_codes(codes: Codes, unrolled: tuple[int, ...], packed: Codes) -> None:
    for index in numba.prange(len(codes) // _CODES_IN_A_WORD):
        word = uint64(0)
        for place in range(_CODES_IN_A_WORD):
            word |= uint64(codes[uint64(index * _CODES_IN_A_WORD + place)]) << uint64(len(unrolled) * place)
        for place in range(len(unrolled)):
            packed[uint64(index * len(unrolled) + place)] = word >> uint64(8 * place)


@kernel
def unpack_codes(packed: Codes, unrolled: tuple[int, ...], codes: Codes) -> None:
    for index in numba.prange(len(codes) // _CODES_IN_A_WORD):
        word = _word(packed, index, unrolled)
        for place in range(_CODES_IN_A_WORD):
            code = word >> uint64(len(unrolled) * place) & uint64(2 ** len(unrolled) - 1)
            codes[uint64(index * _CODES_IN_A_WORD + place)] = code


@numba.njit(fastmath=True, error_model="numpy")
def _dot_by_word(row: Codes, unrolled: tuple[int, ...], levels: Floats, inputs: Floats, sums: Floats) -> None:
    is_even = levels[0] == 0 and levels[-1] == len(levels) - 1
    for index in range(len(sums)):
        word = _word(row, index, unrolled)
        total = float32(0)
        for place in range(_CODES_IN_A_WORD):
            code = np.int32(word >> uint64(len(unrolled) * place) & uint64(2 ** len(unrolled) - 1))
            total += (float32(code) if is_even else levels[np.uint32(code)]) * inputs[place, index]
        sums[index] = total


@numba.njit(fastmath=True, error_model="numpy")
def _scaled_sum(sums: Floats, scales: Floats, words_in_a_group: tuple[int, ...]) -> Any:
    total = float32(0)
    for group in range(len(scales)):
        for place in range(len(words_in_a_group)):
            total += sums[group * len(words_in_a_group) + place] * scales[group]
    return total


@kernel
def multiply_levels(
    packed: Codes,
    unrolled: tuple[int, ...],
    levels: Floats,
    scales: Floats,
    words_in_a_group: tuple[int, ...],
    inputs: Floats,
    outputs: Floats,
) -> None:
    """Multiplies inputs [tokens, 8, words] by a matrix of `levels[code] * scale`, without dequantizing it."""
    for row in numba.prange(len(packed)):
        sums = np.empty(inputs.shape[2], float32)
        for token in range(len(inputs)):
            _dot_by_word(packed[row], unrolled, levels, inputs[token], sums)
            outputs[token, row] = _scaled_sum(sums, scales[row], words_in_a_group)
