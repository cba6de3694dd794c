"""Fused, threaded Numba kernels. fastmath stays off, so that each agrees exactly with its torch equivalent."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray

from qtool.numeric.error_costs import ERROR_CAP
from qtool.numeric.format import SMALLEST_NORMAL

Floats = NDArray[float32]
Codes = NDArray[np.integer[Any]]

_SMALLEST = float32(SMALLEST_NORMAL)
_CAP = float32(ERROR_CAP)
_RUN = 128
"""The number of capped errors whose sum fits in 32 bits, which vectorise twice as well as 64."""


def launch(compiled: Callable[..., None], *arguments: Any) -> None:
    """Runs a Numba kernel on tensors, with as many threads as torch uses. Outputs must be contiguous."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    compiled(*(a.detach().contiguous().numpy() if isinstance(a, torch.Tensor) else a for a in arguments))
    if torch.get_num_threads() != threads:  # numba, as it starts, claims every core in the OpenMP that torch uses too
        torch.set_num_threads(threads)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    compiled = numba.njit(parallel=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # with nowhere to write, it is compiled in each process
        compiled.enable_caching()
    return compiled


@numba.njit(inline="always", error_model="numpy")
def _as_stored(scale: Any, dropped_bits: int, least: Any, least_normal: Any) -> Any:
    """Rounds an fp32 scale to the nearest value of a narrower float type, with ties to even."""
    if scale < least_normal:
        return np.rint(scale / least) * least
    if dropped_bits == 0:
        return scale
    pattern = float32(scale).view(np.int32)
    pattern += (1 << (dropped_bits - 1)) - 1 + ((pattern >> dropped_bits) & 1)
    return np.int32(pattern >> dropped_bits << dropped_bits).view(float32)


@numba.njit(inline="always")
def _extremes(values: Floats) -> tuple[Any, Any]:
    """Returns the minimum and maximum of the values and zero, by integer maxima, which vectorise unlike floats."""
    most_negative = np.uint32(0x80000000)
    most_positive = np.int32(0)
    for j in range(values.size):
        most_negative = max(most_negative, float32(values[j]).view(np.uint32))
        most_positive = max(most_positive, float32(values[j]).view(np.int32))
    return np.uint32(most_negative).view(float32), np.int32(most_positive).view(float32)


@numba.njit(inline="always")
def _nearest_step(steps: Any, lowest: Any, highest: Any) -> Any:
    nearest = np.rint(steps)
    nearest = nearest if nearest > lowest else lowest
    return nearest if nearest < highest else highest


@numba.njit(inline="always")
def _charge(steps: Any, zero: Any, last: Any, cost: Any) -> Any:
    miss = _nearest_step(steps, -zero, last - zero) - steps
    charge = miss * miss * cost
    return np.uint32(np.int32(charge if charge < _CAP else _CAP))


@kernel
def search_ranges(
    groups: Floats,
    costs: Floats,
    shrinks: Floats,
    limits: Floats,
    dropped_bits: int,
    top: int,
    symmetric: bool,
    found: Floats,
) -> None:
    scales = found[0]
    zeros = found[1]
    up_factor, down_factor, least, greatest, least_normal = limits
    last = float32(top)
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            cost = costs[group]
            low, high = _extremes(values)
            up = high * up_factor
            down = -low * down_factor
            step = max(up, down) if symmetric else up + down
            best = float32(np.inf)
            for shrink in shrinks:
                scale = _as_stored(min(max(step * shrink, least), greatest), dropped_bits, least, least_normal)
                inverse = float32(1) / scale
                relative = scale / max(step, least)
                below = np.floor(last * float32(0.5) - (high + low) * float32(0.5) / scale)
                first = float32((top + 1) // 2) if symmetric else min(max(below, float32(0)), last)
                second = first if symmetric else min(max(below + float32(1), float32(0)), last)
                first_total = np.int64(0)
                second_total = first_total
                for start in range(0, values.size, _RUN):
                    run = values[start : start + _RUN]
                    run_cost = cost[start : start + _RUN]
                    one = np.uint32(0)
                    other = one
                    for j in range(run.size):
                        steps = run[j] * inverse
                        one = np.uint32(one + _charge(steps, first, last, run_cost[j]))
                        other = np.uint32(other + _charge(steps, second, last, run_cost[j]))
                    first_total = first_total + np.int64(one)
                    second_total = second_total + np.int64(other)
                for zero, total in ((first, first_total), (second, second_total)):
                    error = float32(total) * (relative * relative)
                    if error < best:
                        best = error
                        scales[row, group] = scale
                        zeros[row, group] = zero


@kernel
def search_counts(
    groups: Floats, costs: Floats, origin: Floats, added: Floats, top: int, zero: int, most_steps: int, found: Floats
) -> None:
    """Searches a K-quant's integer scales and minimums, vectorised over candidates so sums keep column order."""
    last = float32(top)
    most = float32(most_steps)
    moves = added.shape[1]
    for row in numba.prange(groups.shape[0]):
        counts = np.empty(moves, float32)
        minimums = np.empty(moves, float32)
        inverses = np.empty(moves, float32)
        zeros = np.empty(moves, float32)
        totals = np.empty(moves, float32)
        for group in range(groups.shape[1]):
            count, step, minimum_count, minimum_step, slide = origin[:, row, group]
            for move in range(moves):
                counts[move] = _nearest_step(count + added[0, move], float32(1), most)
                slid = np.rint(minimum_count + (counts[move] - count) * slide)
                minimums[move] = _nearest_step(slid + added[1, move], float32(0), most)
            for move in range(moves):
                inverses[move] = float32(1) / (counts[move] * step)
                zeros[move] = minimums[move] * minimum_step * inverses[move] + float32(zero)
                totals[move] = 0
            for column in range(groups.shape[2]):
                value = groups[row, group, column]
                cost = costs[group, column]
                for move in range(moves):
                    level = value * inverses[move] + zeros[move]
                    miss = _nearest_step(level, float32(0), last) - level
                    totals[move] += miss * miss * cost
            best = 0
            least = float32(np.inf)
            for move in range(moves):
                error = totals[move] * counts[move] * counts[move]
                if error < least:
                    best = move
                    least = error
            found[0, row, group] = counts[best]
            found[1, row, group] = minimums[best]


@kernel
def rounding_residual(groups: Floats, scales: Floats, zeros: Floats, top: int, lost: Floats) -> None:
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            out = lost[row, group]
            scale = scales[row, group]
            zero = zeros[row, group]
            inverse = float32(1) / scale
            for j in range(values.size):
                out[j] = values[j] - _nearest_step(values[j] * inverse, -zero, float32(top) - zero) * scale


@kernel
def search_level_scales(
    groups: Floats, costs: Floats, levels: Floats, thresholds: Floats, shrinks: Floats, scales: Floats
) -> None:
    """Searches each group's scale for the least weighted error. `scales` holds each group's absmax on entry."""
    for row in numba.prange(groups.shape[0]):
        steps = np.empty(groups.shape[2], float32)
        nearest = np.empty(groups.shape[2], float32)
        for group in range(groups.shape[1]):
            values = groups[row, group]
            cost = costs[group]
            peak = scales[row, group]
            best = float32(np.inf)
            for shrink in shrinks:
                inverse = float32(1) / max(peak * shrink, _SMALLEST)
                for j in range(values.size):
                    steps[j] = values[j] * inverse
                    nearest[j] = levels[0]
                for level_index in range(thresholds.size):  # for a few levels, this vectorises where a search does not
                    threshold = thresholds[level_index]
                    level = levels[level_index + 1]
                    for j in range(values.size):
                        nearest[j] = level if threshold < steps[j] else nearest[j]
                total = np.int64(0)
                for j in range(values.size):
                    charge = (nearest[j] - steps[j]) * (nearest[j] - steps[j]) * cost[j]
                    total += np.int32(charge if charge < _CAP else _CAP)
                error = float32(total) * (shrink * shrink)
                if error < best:
                    best = error
                    scales[row, group] = peak * shrink


@kernel
def find_peaks(groups: Floats, peaks: Floats) -> None:
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            most = np.int32(0)
            for j in range(values.size):
                most = max(most, np.int32(float32(values[j]).view(np.int32) & 0x7FFFFFFF))
            peaks[row, group] = np.int32(most).view(float32)


@kernel
def find_ranges(groups: Floats, found: Floats) -> None:
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            found[0, row, group], found[1, row, group] = _extremes(groups[row, group])


@kernel
def encode_integers(groups: Floats, scales: Floats, zeros: Floats, top: int, codes: Codes) -> None:
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            out = codes[row, group]
            inverse = float32(1) / scales[row, group]
            zero = zeros[row, group]
            for j in range(values.size):
                out[j] = np.int32(_nearest_step(values[j] * inverse, -zero, float32(top) - zero) + zero)


@kernel
def encode_sixteen_levels(groups: Floats, inverses: Floats, thresholds: Floats, codes: Codes) -> None:
    width = groups.shape[2]
    for row in numba.prange(groups.shape[0]):
        steps = np.empty(groups.shape[1] * width, float32)
        out = codes[row].reshape(-1)
        fixed = thresholds.copy()
        for group in range(groups.shape[1]):
            values = groups[row, group]
            part = steps[group * width :]
            inverse = inverses[row, group]
            for j in range(width):
                part[j] = values[j] * inverse
        for j in range(steps.size):
            below = 0
            for level_index in range(15):  # a constant, so that this unrolls and the row vectorises
                below += fixed[level_index] < steps[j]
            out[j] = below


@kernel
def encode_minifloats(
    groups: Floats, scales: Floats, largest: float, least_exponent: int, mantissa_bits: int, bits: int, codes: Codes
) -> None:
    most = float32(largest)
    least = np.int32(least_exponent)
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            out = codes[row, group]
            scale = scales[row, group]
            for j in range(values.size):
                scaled = float32(values[j] / scale)
                size = float32(abs(scaled) if abs(scaled) < most else most)
                exponent = max(np.int32((size.view(np.int32) >> 23) - 127), least)
                per_unit = np.int32((mantissa_bits + 127 - exponent) << 23).view(float32)
                code = np.int32((exponent - least) << mantissa_bits) + np.int32(np.rint(size * per_unit))
                out[j] = code | (np.int32(scaled.view(np.int32) < 0) << (bits - 1))


@kernel
def round_to_minifloats(
    groups: Floats, scales: Floats, largest: float, least_exponent: int, mantissa_bits: int, rounded: Floats
) -> None:
    most = float32(largest)
    least = np.int32(least_exponent + 127)
    added = np.int32(23 - mantissa_bits)
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            values = groups[row, group]
            out = rounded[row, group]
            scale = scales[row, group]
            for j in range(values.size):
                scaled = float32(values[j] / scale)
                size = float32(most if abs(scaled) > most else abs(scaled))
                large = np.int32((max(np.int32(size.view(np.int32) >> 23), least) + added) << 23).view(float32)
                out[j] = np.copysign(float32(size + large) - large, scaled) * scale
