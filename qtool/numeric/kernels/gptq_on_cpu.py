"""Numba kernels that run GPTQ over a panel of columns. Rows are independent, so each SIMD lane takes one.

A task copies its rows into tiles of [columns, lanes], which stay in the L1 cache.
"""

from typing import Any

import numba
import numpy as np
from numpy import float32

from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.kernels.lanes import Lanes, absolute, load, maximum, minimum, rint, splat, store, where
from qtool.numeric.kernels.on_cpu import Codes, Floats, kernel
from qtool.numeric.scale_search import LANES, ScaleLimits

_FEW_LEVELS = 32
_ALIGNMENT = 16  # floats in a cache line

device_function = numba.njit(error_model="numpy", forceinline=True, _nrt=False)
"""Compiles a kernel's helper. It allocates nothing, so it needs no reference counts, which would slow inner loops."""


@numba.njit
def new_tile(height: int) -> Floats:
    """Allocates [height, LANES] zeros that start on a cache line."""
    memory = np.zeros(height * LANES + _ALIGNMENT, float32)
    start = -(np.int64(memory.ctypes.data) // 4) % _ALIGNMENT
    return memory[start : start + height * LANES].reshape(height, LANES)


@device_function
def read_columns(rows: Floats, columns: Codes, tile: Floats) -> None:
    for lane in range(min(LANES, len(rows))):
        for place in range(len(columns)):
            tile[place, lane] = rows[lane, np.uint64(columns[place])]


@device_function
def write_columns(tile: Floats, columns: Codes, rows: Floats) -> None:
    for lane in range(min(LANES, len(rows))):
        for place in range(len(columns)):
            rows[lane, np.uint64(columns[place])] = tile[place, lane]


@device_function
def rows_in_use(rows: int, scratch: Floats) -> Lanes:
    """Returns a mask that is false for the lanes past a matrix's last row."""
    for lane in range(LANES):
        scratch[0, lane] = lane
    return load(scratch, 0) < rows


@device_function
def with_feedback(value: Lanes, errors: Floats, upper: Floats, column: int, start: int, stop: int) -> Lanes:
    """Adds to a column the compensation for the errors of the columns from `stop - 1` down to `start`."""
    for later in range(stop - 1, start - 1, -1):
        value = value + load(errors, later) * upper[column, np.uint64(later)]
    return value


@device_function
def _nearest_level(steps: Lanes, levels: Floats, scratch: Floats) -> Lanes:
    last = len(levels) - 1
    if levels[0] == 0 and levels[last] == last:
        return minimum(maximum(rint(steps), 0), levels[last])
    if last < _FEW_LEVELS:
        nearest = splat(levels[0])
        for index in range(last):
            nearest = where((levels[index] + levels[index + 1]) * float32(0.5) < steps, levels[index + 1], nearest)
        return nearest
    store(scratch, 0, steps)
    for lane in range(LANES):  # a branchless binary search
        base = 0
        span = last + 1
        while span > 1:
            half = span // 2
            base += half * ((levels[base + half - 1] + levels[base + half]) * float32(0.5) < scratch[0, lane])
            span -= half
        scratch[0, lane] = levels[base]
    return load(scratch, 0)


@device_function
def _reciprocal(scale: Lanes) -> Lanes:
    return 1 / where(SMALLEST_NORMAL < absolute(scale), scale, SMALLEST_NORMAL)


@device_function
def _stored(count: Lanes, least: int, limits: ScaleLimits) -> Lanes:
    """Rounds a number of steps to one that the format can store."""
    count = minimum(maximum(count, least), limits.most_count)
    spread = count * limits.splitter
    return rint(where(1 < splat(limits.splitter), spread - (spread - count), count))


@device_function
def _candidate(
    low: Lanes, high: Lanes, step: Lanes, minimum_step: Lanes, move: Floats, levels: Floats, limits: ScaleLimits
) -> tuple[Lanes, Lanes]:
    """Returns the scale and the offset that one move away from a group's full range gives."""
    top = levels[len(levels) - 1] - float32(limits.zero)
    bottom = levels[0] - float32(limits.zero)
    if limits.has_minimum:
        full = (high - low) / top
    elif move[1] > 0:
        full = maximum(high / top, low / bottom)
    else:
        full = maximum(high / -bottom, low / -top)
    count = full / step
    scale = _stored(count + maximum(count * limits.pace, 1) * move[0], 1, limits) * step
    if not limits.has_minimum:
        return scale * move[1], scale * (move[1] * -float32(limits.zero))
    centred = (scale * top - (high + low)) * 0.5 / minimum_step
    moved = centred + maximum(scale * limits.minimum_pace / minimum_step, 1) * move[1]
    return scale, 0 - _stored(moved, 0, limits) * minimum_step


@device_function
def _best_candidate(
    weights: Floats,
    values: Floats,
    upper: Floats,
    costs: Floats,
    step: Lanes,
    minimum_step: Lanes,
    moves: Floats,
    levels: Floats,
    limits: ScaleLimits,
    scratch: Floats,
) -> tuple[Lanes, Lanes]:
    """Returns a group's scale and offset with the least loss. `values` are its weights with the feedback so far."""
    errors = scratch[1:]
    low = splat(0)
    high = splat(0)
    for column in range(len(values)):
        low = minimum(load(values, column), low)
        high = maximum(load(values, column), high)
    least = splat(np.inf)
    best_scale = step
    best_offset = splat(0)
    for index in range(len(moves)):
        scale, offset = _candidate(low, high, step, minimum_step, moves[index], levels, limits)
        inverse = _reciprocal(scale)
        loss = splat(0)
        for column in range(len(values) - 1, -1, -1):
            value = load(values, column)
            if limits.with_feedback:
                value = with_feedback(value, errors, upper, column, column + 1, len(values))
            steps = (value - offset) * inverse
            level = _nearest_level(steps, levels, scratch)
            if limits.with_feedback:
                store(errors, column, load(weights, column) - (level * scale + offset))
            miss = level - steps
            loss = loss + miss * miss * costs[column]
        relative = scale / step
        loss = loss * relative * relative
        is_better = loss < least
        least = where(is_better, loss, least)
        best_scale = where(is_better, scale, best_scale)
        best_offset = where(is_better, offset, best_offset)
    return best_scale, best_offset


@kernel
def round_levels(
    weights: Floats,
    feedback: Floats,
    grids: Floats,
    first_row: int,
    columns: Codes,
    upper: Floats,
    costs: Floats,
    group_width: int,
    levels: Floats,
    moves: Floats,
    limits: Any,
) -> None:
    """Runs GPTQ over a panel, for a format with sorted levels. `numeric.panel_rounding` describes the arguments."""
    width = columns.shape[1]
    span = group_width if len(moves) else 1
    tasks = feedback.shape[2] // LANES
    for task in numba.prange(len(weights) * tasks):
        matrix = np.int64(task) // tasks
        first = np.int64(task) % tasks * LANES
        rows = weights[matrix, first:]
        own_grids = grids[:, matrix, first_row + first : first_row + weights.shape[1]]
        groups = columns[matrix, ::span] // group_width
        tile = new_tile(width)
        errors = new_tile(width)
        scales = new_tile(len(groups))
        offsets = new_tile(len(groups))
        scratch = new_tile(1 + span)
        read_columns(rows, columns[matrix], tile)
        # Before a search, the two tiles hold the steps that its scales and its minimums count in.
        read_columns(own_grids[2 if len(moves) else 0], groups, scales)
        read_columns(own_grids[3 if len(moves) else 1], groups, offsets)
        is_a_row = rows_in_use(len(rows), scratch)
        fed = feedback[matrix, :, first:]
        shares = upper[matrix]
        for group in range(len(groups) - 1, -1, -1):
            start = group * span
            stop = start + span
            for column in range(start, stop):
                moved = load(tile, column) + load(fed, column)
                store(errors, column, with_feedback(moved, errors, shares, column, stop, width))
            scale = load(scales, group)
            offset = load(offsets, group)
            if len(moves):
                own = slice(start, stop)
                scale, offset = _best_candidate(
                    tile[own], errors[own], shares[own, own], costs[matrix, own], scale, offset, moves, levels, limits, scratch
                )
                store(scales, group, scale)
                store(offsets, group, offset)
            inverse = _reciprocal(scale)
            for column in range(stop - 1, start - 1, -1):
                value = with_feedback(load(errors, column), errors, shares, column, column + 1, stop)
                rounded = _nearest_level((value - offset) * inverse, levels, scratch) * scale + offset
                error = load(tile, column) - rounded
                store(errors, column, error)
                store(fed, column, where(is_a_row, error, 0))
                store(tile, column, rounded)
        write_columns(tile, columns[matrix], rows)
        if len(moves):
            write_columns(scales, groups, own_grids[0])
            write_columns(offsets, groups, own_grids[1])
