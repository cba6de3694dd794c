"""Numba kernels for GPTQ onto i-quant codebooks, vectorised over the codebook's entries."""

from typing import Any

import numba
import numpy as np
from numpy import float32

from qtool.numeric.kernels.on_cpu import Floats, kernel
from qtool.numeric.lattice import RUN, Signs

_NO_SIGNS = int(Signs.NONE)
_EVEN_SIGNS = int(Signs.EVEN)
_INDEX = 0xFFF
"""The low bits of a loss that hold its codebook index, so that one vectorised integer minimum finds both."""
_NO_ENTRY_YET = 0x7FFFFFFF & ~_INDEX
"""A search's initial key: the largest loss with index 0, so that even a NaN leaves a valid codebook index."""


@numba.njit(inline="always")
def _keyed(loss: Any, entry: int) -> Any:
    return np.int32(np.int32(float32(loss).view(np.int32) & ~_INDEX) | np.int32(entry))


@numba.njit(fastmath=True, error_model="numpy")
def _best_entry(pulls: Floats, base: Any, lengths: Floats, entries: Floats, unrolled: tuple[int, ...]) -> Any:
    """Finds the nearest codebook entry. `unrolled` is as long as an entry, so the compiler can unroll the loop."""
    best = np.int32(_NO_ENTRY_YET)
    for entry in range(lengths.size):
        along = float32(0)
        for j in range(len(unrolled)):
            along += pulls[j] * entries[j, entry]
        best = min(best, _keyed(base + lengths[entry] - float32(2) * along, entry))
    return best


@numba.njit(fastmath=True, error_model="numpy")
def _best_flipped_entry(pulls: Floats, base: Any, lengths: Floats, entries: Floats, unrolled: tuple[int, ...]) -> Any:
    best = np.int32(_NO_ENTRY_YET)
    for entry in range(lengths.size):
        along = pulls[0] * entries[0, entry]
        weakest = along
        for j in range(1, len(unrolled)):
            term = pulls[j] * entries[j, entry]
            along = along + term
            weakest = term if term < weakest else weakest
        best = min(best, _keyed(base + lengths[entry] - float32(2) * along + float32(4) * weakest, entry))
    return best


@numba.njit(error_model="numpy")
def _round_run(
    targets: Floats,
    importance: Floats,
    lengths: Floats,
    entries: Floats,
    unrolled: tuple[int, ...],
    signs: int,
    pulls: Floats,
    nearest: Floats,
) -> None:
    width = len(unrolled)
    minus_signs = 0
    for j in range(RUN):
        pulls[j] = importance[j] * (targets[j] if signs == _NO_SIGNS else abs(targets[j]))
        minus_signs += targets[j] < 0
    must_flip = signs == _EVEN_SIGNS and minus_signs % 2 == 1
    flipped_start = 0
    flipped_key = np.int32(0)
    least_added = float32(np.inf)
    for start in range(0, RUN, width):
        own_pulls = pulls[start:]
        own_lengths = lengths[start // width]
        base = float32(0)
        plain = np.int32(0)
        for j in range(start, start + width):
            base += importance[j] * targets[j] * targets[j]
        if width < RUN or not must_flip:
            plain = np.int32(_best_entry(own_pulls, base, own_lengths, entries, unrolled))
            for j in range(width):
                nearest[start + j] = entries[j, plain & _INDEX]
        if must_flip:
            flipped = np.int32(_best_flipped_entry(own_pulls, base, own_lengths, entries, unrolled))
            added = np.int32(flipped).view(float32) - np.int32(plain).view(float32)
            if start == 0 or added < least_added:
                flipped_start = start
                flipped_key = flipped
                least_added = added
    if must_flip:
        weakest = flipped_start
        for j in range(flipped_start, flipped_start + width):
            nearest[j] = entries[j - flipped_start, flipped_key & _INDEX]
            weakest = j if pulls[j] * nearest[j] < pulls[weakest] * nearest[weakest] else weakest
        nearest[weakest] = -nearest[weakest]
    if signs != _NO_SIGNS:
        for j in range(RUN):
            nearest[j] = -nearest[j] if targets[j] < 0 else nearest[j]


@kernel
def round_runs(
    group: Floats,
    feedback: Floats,
    scales: Floats,
    offsets: Floats,
    lower: Floats,
    costs: Floats,
    importance: Floats,
    lengths: Floats,
    entries: Floats,
    unrolled: tuple[int, ...],
    signs: int,
    found: Floats,
) -> None:
    """Runs GPTQ over one i-quant group. Each row of `found` gets the rounded values, then the best scale's index."""
    width = group.shape[1]
    for row in numba.prange(len(group)):
        fed = np.empty(width, float32)
        values = np.empty(width, float32)
        targets = np.empty(RUN, float32)
        pulls = np.empty(RUN, float32)
        nearest = np.empty(RUN, float32)
        weights = group[row]
        least = float32(np.inf)
        for choice in range(scales.shape[1]):
            scale = scales[row, choice]
            offset = offsets[row, choice]
            total = float32(0)
            for j in range(width):
                fed[j] = feedback[row, j]
            for start in range(width - RUN, -1, -RUN):
                for j in range(RUN - 1, -1, -1):
                    move = fed[start + j]
                    for k in range(j + 1, RUN):
                        move -= targets[k] * lower[start + k, start + j]
                    targets[j] = move
                for j in range(RUN):
                    targets[j] = (weights[start + j] + targets[j] - offset) / scale
                own_lengths = lengths[start // len(unrolled) :]
                _round_run(targets, importance[start:], own_lengths, entries, unrolled, signs, pulls, nearest)
                for k in range(start + RUN - 1, start - 1, -1):
                    values[k] = nearest[k - start] * scale + offset
                    error = weights[k] - values[k]
                    shares = lower[k]
                    total += (error + fed[k]) * (error + fed[k]) * costs[k]
                    for j in range(width):
                        fed[j] += error * shares[j]
                if total >= least:
                    break
            if choice == 0 or total < least:
                least = total
                found[row, width] = choice
                for j in range(width):
                    found[row, j] = values[j]
