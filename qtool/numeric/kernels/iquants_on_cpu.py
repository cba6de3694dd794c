"""A Numba kernel that runs GPTQ over a panel of columns onto an i-quant's codebook, with one row in each SIMD lane.

This is GPTQ by blocks, as in QuIP# (Tseng et al.): the error of a run of eight weights goes to the runs that remain.
"""

from typing import Any

import numba
import numpy as np

from qtool.numeric.kernels.gptq_on_cpu import device_function, new_tile, read_columns, rows_in_use, with_feedback, write_columns
from qtool.numeric.kernels.lanes import Lanes, absolute, load, maximum, minimum, multiply_add, rint, splat, store, where
from qtool.numeric.kernels.on_cpu import Codes, Floats, kernel
from qtool.numeric.lattice import RUN, Signs
from qtool.numeric.scale_search import LANES

_NO_SIGNS = int(Signs.NONE)
_EVEN_SIGNS = int(Signs.EVEN)


@device_function
def _best_entry(pulls: Floats, lengths: Floats, entries: Floats, unrolled: tuple[int, ...]) -> Lanes:
    """Finds the nearest codebook entry. `unrolled` is as long as an entry, so the compiler can unroll the loop."""
    least = splat(np.inf)
    best = splat(0)
    for entry in range(len(entries)):
        loss = splat(lengths[entry])
        for place in range(len(unrolled)):
            loss = multiply_add(load(pulls, place), entries[entry, place], loss)
        best = where(loss < least, entry, best)
        least = minimum(loss, least)
    return best


@device_function
def _best_entries(
    pulls: Floats, lengths: Floats, entries: Floats, unrolled: tuple[int, ...]
) -> tuple[Lanes, Lanes, Lanes]:
    """Finds the nearest codebook entry, the nearest with one wrong sign, and the loss that the latter adds."""
    least = splat(np.inf)
    least_flipped = least
    best = splat(0)
    best_flipped = best
    for entry in range(len(entries)):
        weakest = load(pulls, 0) * entries[entry, 0]
        loss = weakest + lengths[entry]
        for place in range(1, len(unrolled)):
            term = load(pulls, place) * entries[entry, place]
            loss = loss + term
            weakest = maximum(term, weakest)
        flipped = multiply_add(weakest, -2, loss)
        best = where(loss < least, entry, best)
        least = minimum(loss, least)
        best_flipped = where(flipped < least_flipped, entry, best_flipped)
        least_flipped = minimum(flipped, least_flipped)
    return best, best_flipped, least_flipped - least


@device_function
def _round_run(
    run: Floats,
    importance: Floats,
    lengths: Floats,
    entries: Floats,
    unrolled: tuple[int, ...],
    signs: int,
    scratch: Floats,
) -> None:
    """Replaces eight targets by the nearest run that the format can store."""
    size = len(unrolled)
    pulls = scratch[:RUN]
    nearest = scratch[RUN : 2 * RUN]
    picks = scratch[2 * RUN :]
    parity = splat(1)
    for place in range(RUN):
        target = load(run, place)
        parity = where(target < 0, 0 - parity, parity)
        store(pulls, place, (target if signs == _NO_SIGNS else absolute(target)) * importance[place] * -2)
    flipped_part = splat(-1)
    least_added = where(parity < 0, np.inf, -np.inf)
    for part in range(RUN // size):
        if signs == _EVEN_SIGNS:
            best, flipped, added = _best_entries(pulls[part * size :], lengths[part], entries, unrolled)
            flipped_part = where(added < least_added, part, flipped_part)
            least_added = minimum(added, least_added)
            store(picks, 2 + part, flipped)
        else:
            best = _best_entry(pulls[part * size :], lengths[part], entries, unrolled)
        store(picks, part, best)
    flipped_place = splat(-1)
    weakest = splat(-np.inf)
    for part in range(RUN // size):
        is_flipped = absolute(flipped_part - part) < 0.5
        store(picks, part, where(is_flipped, load(picks, 2 + part), load(picks, part)))
        for lane in range(LANES):
            entry = np.uint64(picks[part, lane])
            for place in range(size):
                nearest[part * size + place, lane] = entries[entry, place]
        for place in range(part * size, (part + 1) * size):  # flip the cheapest sign to make the parity even
            term = where(is_flipped, load(pulls, place) * load(nearest, place), -np.inf)
            flipped_place = where(weakest < term, place, flipped_place)
            weakest = maximum(term, weakest)
    for place in range(RUN):
        value = load(nearest, place)
        if signs != _NO_SIGNS:
            value = where(load(run, place) < 0, 0 - value, value)
        store(run, place, where(absolute(flipped_place - place) < 0.5, 0 - value, value))


@kernel
def round_runs(
    weights: Floats,
    feedback: Floats,
    grids: Floats,
    first_row: int,
    columns: Codes,
    upper: Floats,
    costs: Floats,
    span: int,
    importance: Floats,
    lengths: Floats,
    entries: Floats,
    unrolled: tuple[int, ...],
    signs: int,
    moves: Floats,
    limits: Any,
) -> None:
    """Runs GPTQ over a panel, for an i-quant. `numeric.panel_rounding` describes the arguments."""
    width = columns.shape[1]
    tasks = feedback.shape[2] // LANES
    for task in numba.prange(len(weights) * tasks):
        matrix = np.int64(task) // tasks
        first = np.int64(task) % tasks * LANES
        rows = weights[matrix, first:]
        own_grids = grids[:, matrix, first_row + first : first_row + weights.shape[1]]
        groups = columns[matrix, ::span] // span
        tile = new_tile(width)
        errors = new_tile(width)
        scales = new_tile(len(groups))
        offsets = new_tile(len(groups))
        steps = new_tile(len(groups))
        moved = new_tile(span)
        rounded = new_tile(span)
        best = new_tile(span)
        run = new_tile(RUN)
        scratch = new_tile(3 * RUN)
        read_columns(rows, columns[matrix], tile)
        read_columns(own_grids[0], groups, scales)
        read_columns(own_grids[1], groups, offsets)
        read_columns(own_grids[2], groups, steps)
        is_a_row = rows_in_use(len(rows), scratch)
        fed = feedback[matrix, :, first:]
        shares = upper[matrix]
        for group in range(len(groups) - 1, -1, -1):
            start = group * span
            stop = start + span
            for column in range(start, stop):
                store(moved, column - start, with_feedback(load(fed, column), errors, shares, column, stop, width))
            step = load(steps, group)
            count = rint(load(scales, group) / step)
            shift = load(offsets, group) / load(scales, group)
            least = splat(np.inf)
            for index in range(len(moves)):
                scale = minimum(maximum(count + moves[index, 0], 1), limits.most_count) * step
                offset = scale * shift * moves[index, 1]
                loss = splat(0)
                for low in range(stop - RUN, start - 1, -RUN):
                    high = low + RUN
                    # The errors that would leave no loss, if the run could take any values.
                    for column in range(high - 1, low - 1, -1):
                        push = with_feedback(load(moved, column - start), errors, shares, column, column + 1, stop)
                        store(errors, column, 0 - push)
                        store(run, column - low, (load(tile, column) + push - offset) / scale)
                    own_lengths = lengths[matrix, low // len(unrolled) :]
                    _round_run(run, importance[matrix, low:], own_lengths, entries, unrolled, signs, scratch)
                    for column in range(high - 1, low - 1, -1):
                        value = load(run, column - low) * scale + offset
                        error = load(tile, column) - value
                        store(rounded, column - start, value)
                        store(errors, column, error)
                        miss = with_feedback(load(moved, column - start), errors, shares, column, column + 1, stop)
                        loss = loss + (miss + error) * (miss + error) * costs[matrix, column]
                is_better = (loss if index else splat(-1)) < least
                least = where(is_better, loss, least)
                store(scales, group, where(is_better, scale, load(scales, group)))
                store(offsets, group, where(is_better, offset, load(offsets, group)))
                for place in range(span):
                    store(best, place, where(is_better, load(rounded, place), load(best, place)))
            for column in range(start, stop):
                error = load(tile, column) - load(best, column - start)
                store(errors, column, error)
                store(fed, column, where(is_a_row, error, 0))
                store(tile, column, load(best, column - start))
        write_columns(tile, columns[matrix], rows)
        write_columns(scales, groups, own_grids[0])
        write_columns(offsets, groups, own_grids[1])
