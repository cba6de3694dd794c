"""Triton kernels that run GPTQ over a panel of columns, with its choice of scales, for a whole stack of matrices.

They take the arguments of the CPU kernels and follow the same steps. One program rounds one row, and keeps a group's
columns for all its candidate scales in a tile of [columns, candidates].
"""

import triton
import triton.language as tl
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.kernels import in_triton
from qtool.numeric.lattice import RUN, Signs
from qtool.numeric.scale_search import ScaleLimits

Outputs = tuple[Tensor, Tensor, Tensor]

_FIXED_SPAN = 32  # the columns that a program holds at once where there is no search
_CHUNK = tl.constexpr(32)
_ENTRIES_AT_ONCE = tl.constexpr(256)
_RUN = tl.constexpr(RUN)
_NO_SIGNS = tl.constexpr(int(Signs.NONE))
_EVEN_SIGNS = tl.constexpr(int(Signs.EVEN))
_SMALLEST = tl.constexpr(SMALLEST_NORMAL)
_INFINITY = tl.constexpr(float("inf"))
_WHOLE = tl.constexpr(2.0**23)
"""Adding this to a smaller positive float and subtracting it again rounds to an integer, with ties to even."""


def round_levels(
    weights: Tensor,
    feedback: Tensor,
    grids: Tensor,
    rows: range,
    columns: Tensor,
    upper: Tensor,
    costs: Tensor,
    group_width: int,
    levels: Tensor,
    moves: Tensor,
    limits: ScaleLimits,
) -> Outputs:
    tensors = weights, feedback, grids, columns, upper, costs, levels, moves if len(moves) else levels
    numbers = constants(tuple(limits), weights.device)  # as arguments, the largest would be typed as fp64
    span = group_width if len(moves) else _FIXED_SPAN
    search = len(moves), triton.next_power_of_2(max(1, len(moves))), limits.has_minimum, limits.with_feedback
    sizes = *_sizes(weights, feedback, grids, rows), group_width, len(levels) - 1, (len(levels) - 1).bit_length(), span
    in_triton.launch(_round_levels, weights.shape[:2].numel(), *tensors, numbers, *sizes, *search)
    return weights, feedback, grids


def round_runs(
    weights: Tensor,
    feedback: Tensor,
    grids: Tensor,
    rows: range,
    columns: Tensor,
    upper: Tensor,
    costs: Tensor,
    span: int,
    importance: Tensor,
    lengths: Tensor,
    entries: Tensor,
    unrolled: tuple[int, ...],
    signs: int,
    moves: Tensor,
    limits: ScaleLimits,
) -> Outputs:
    tensors = weights, feedback, grids, columns, upper, costs, importance, lengths, entries, moves
    sizes = *_sizes(weights, feedback, grids, rows), int(limits.most_count), *entries.shape, signs, span
    search = len(moves), triton.next_power_of_2(len(moves))
    in_triton.launch(_round_runs, weights.shape[:2].numel(), *tensors, *sizes, *search)
    return weights, feedback, grids


def _sizes(weights: Tensor, feedback: Tensor, grids: Tensor, rows: range) -> tuple[int, ...]:
    return *weights.shape[1:], *feedback.shape[1:], rows.start, *grids.shape[2:], grids.stride(0)


@triton.jit
def _row(tile: tl.tensor, index: int) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == index, tile, 0.0), 0)


@triton.jit
def _shares(upper: tl.tensor, width: int, start: int, column: int, span: tl.constexpr) -> tl.tensor:
    """Returns the share of one column's error that each earlier column of its group takes on, as [span, 1]."""
    place = tl.arange(0, span)
    return tl.load(upper + (start + place) * width + start + column, place < column, 0.0)[:, None]


@triton.jit
def _feedback(fed: tl.tensor, stride: int, upper: tl.tensor, width: int, start: int, span: tl.constexpr) -> tl.tensor:
    """Returns a group's compensation for all later columns. The panel's later errors have replaced theirs in `fed`."""
    tl.debug_barrier()  # other threads stored those errors
    place = start + tl.arange(0, span)
    total = tl.load(fed + place * stride, place < width, 0.0)
    for first in range(start + span, width, _CHUNK):
        later = first + tl.arange(0, _CHUNK)
        shares = tl.load(upper + place[:, None] * width + later[None, :], later[None, :] < width, 0.0)
        total += tl.sum(shares * tl.load(fed + later * stride, later < width, 0.0)[None, :], 1)
    return total


@triton.jit
def _nearest_level(steps: tl.tensor, levels: tl.tensor, last: int, halvings: tl.constexpr) -> tl.tensor:
    if (tl.load(levels) == 0) & (tl.load(levels + last) == last):
        nearest = tl.minimum(tl.maximum(steps, 0.0), last) + _WHOLE - _WHOLE
    else:
        index = tl.zeros(steps.shape, tl.int32)
        for halving in tl.static_range(halvings):
            higher = index + (1 << (halvings - 1 - halving))
            threshold = tl.load(levels + higher - 1, higher <= last, _INFINITY) + tl.load(levels + higher, higher <= last, 0.0)
            index = tl.where(threshold * 0.5 < steps, higher, index)
        nearest = tl.load(levels + index)
    return nearest


@triton.jit
def _reciprocal(scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.where(tl.abs(scale) > _SMALLEST, scale, _SMALLEST))


@triton.jit
def _stored(count: tl.tensor, least: tl.constexpr, limits: tl.tensor) -> tl.tensor:
    """Rounds a number of steps to one that the format can store."""
    count = tl.minimum(tl.maximum(count, least), tl.load(limits))
    splitter = tl.load(limits + 1)
    spread = count * splitter
    count = tl.where(splitter > 1, spread - (spread - count), count)
    return tl.where(count < _WHOLE, count + _WHOLE - _WHOLE, count)


@triton.jit
def _candidates(
    values: tl.tensor,
    step: tl.tensor,
    minimum_step: tl.tensor,
    first_moves: tl.tensor,
    second_moves: tl.tensor,
    bottom: tl.tensor,
    top: tl.tensor,
    limits: tl.tensor,
    has_minimum: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scale and the offset that each move away from a group's full range gives."""
    low = tl.minimum(tl.min(values, 0), 0.0)
    high = tl.maximum(tl.max(values, 0), 0.0)
    if has_minimum:
        full = tl.div_rn(high - low, top)
    else:
        upright = tl.maximum(tl.div_rn(high, top), tl.div_rn(low, bottom))
        full = tl.where(second_moves > 0, upright, tl.maximum(tl.div_rn(high, -bottom), tl.div_rn(low, -top)))
    count = tl.div_rn(full, step)
    scales = _stored(count + tl.maximum(count * tl.load(limits + 2), 1.0) * first_moves, 1.0, limits) * step
    if has_minimum:
        centred = tl.div_rn((scales * top - (high + low)) * 0.5, minimum_step)
        pace = tl.maximum(tl.div_rn(scales * tl.load(limits + 5), minimum_step), 1.0)
        offsets = -_stored(centred + pace * second_moves, 0.0, limits) * minimum_step
    else:
        offsets = scales * (second_moves * -tl.load(limits + 3))
        scales *= second_moves
    return scales, offsets


@triton.jit
def _round_levels(
    weights: tl.tensor,
    feedback: tl.tensor,
    grids: tl.tensor,
    columns: tl.tensor,
    upper: tl.tensor,
    costs: tl.tensor,
    levels: tl.tensor,
    moves: tl.tensor,
    limits: tl.tensor,
    rows: int,
    all_columns: int,
    width: int,
    padded_rows: int,
    first_row: int,
    all_rows: int,
    groups: int,
    grid_size: int,
    group_width: int,
    last: int,
    halvings: tl.constexpr,
    span: tl.constexpr,
    move_count: tl.constexpr,
    tile_moves: tl.constexpr,
    has_minimum: tl.constexpr,
    with_feedback: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    matrix = program // rows
    weights += program * all_columns
    feedback += matrix * width * padded_rows + program % rows
    grids += (matrix * all_rows + first_row + program % rows) * groups
    upper += matrix * width * width
    place = tl.arange(0, span)
    spans = tl.cdiv(width, span)
    for done in range(spans):
        start = (spans - 1 - done) * span
        live = start + place < width
        column = tl.load(columns + matrix * width + start + place, live, 0)
        own = tl.load(weights + column, live, 0.0)
        values = own + _feedback(feedback, padded_rows, upper, width, start, span)
        if move_count:
            grid = grids + tl.load(columns + matrix * width + start) // group_width
            step = tl.load(grid + 2 * grid_size)
            move = 2 * tl.minimum(tl.arange(0, tile_moves), move_count - 1)
            bottom = tl.load(levels) - tl.load(limits + 3)
            top = tl.load(levels + last) - tl.load(limits + 3)
            scales, offsets = _candidates(
                values, step, tl.load(grid + 3 * grid_size), tl.load(moves + move), tl.load(moves + move + 1), bottom, top, limits, has_minimum
            )
            inverses = _reciprocal(scales)
            tile = tl.broadcast_to(values[:, None], (span, tile_moves))
            losses = tl.zeros_like(scales)
            for count in range(span):
                j = span - 1 - count
                steps = (_row(tile, j) - offsets) * inverses
                level = _nearest_level(steps, levels, last, halvings)
                losses += (level - steps) * (level - steps) * tl.load(costs + matrix * width + start + j)
                if with_feedback:
                    errors = tl.load(weights + tl.load(columns + matrix * width + start + j)) - (level * scales + offsets)
                    tile += errors[None, :] * _shares(upper, width, start, j, span)
            relative = tl.div_rn(scales, step)
            is_best = tl.arange(0, tile_moves) == tl.argmin(losses * relative * relative, 0)
            tl.store(grid, tl.sum(tl.where(is_best, scales, 0.0), 0))
            tl.store(grid + grid_size, tl.sum(tl.where(is_best, offsets, 0.0), 0))
            tl.debug_barrier()
        scale = tl.load(grids + column // group_width)
        offset = tl.load(grids + grid_size + column // group_width)
        inverse = _reciprocal(scale)
        for count in range(tl.minimum(span, width - start) - 1):
            j = tl.minimum(span, width - start) - 1 - count
            rounded = _nearest_level((values - offset) * inverse, levels, last, halvings) * scale + offset
            error = tl.sum(tl.where(place == j, own - rounded, 0.0), 0)
            values += error * tl.reshape(_shares(upper, width, start, j, span), (span,))
        # No feedback reaches a column after its turn, so this repeats what the loop found.
        rounded = _nearest_level((values - offset) * inverse, levels, last, halvings) * scale + offset
        tl.store(weights + column, rounded, live)
        tl.store(feedback + (start + place) * padded_rows, own - rounded, live)


@triton.jit
def _best_entries(
    pulls: tl.tensor, first: int, lengths: tl.tensor, entries: tl.tensor, entry_count: int, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds the nearest codebook entry, the nearest with one wrong sign, and the loss that the latter adds."""
    least = tl.full((pulls.shape[1],), _INFINITY, tl.float32)
    least_flipped = least
    best = tl.zeros((pulls.shape[1],), tl.int32)
    best_flipped = best
    for start in range(0, entry_count, _ENTRIES_AT_ONCE):
        entry = start + tl.arange(0, _ENTRIES_AT_ONCE)
        losses = tl.broadcast_to(tl.load(lengths + entry)[None, :], (pulls.shape[1], _ENTRIES_AT_ONCE))
        weakest = tl.full(losses.shape, -_INFINITY, tl.float32)
        for place in tl.static_range(size):
            terms = _row(pulls, first + place)[:, None] * tl.load(entries + entry * size + place)[None, :]
            losses += terms
            weakest = tl.maximum(weakest, terms)
        loss, index = tl.min(losses, 1, return_indices=True)
        best = tl.where(loss < least, start + index, best)
        least = tl.minimum(loss, least)
        loss, index = tl.min(losses - 2 * weakest, 1, return_indices=True)
        best_flipped = tl.where(loss < least_flipped, start + index, best_flipped)
        least_flipped = tl.minimum(loss, least_flipped)
    return best, best_flipped, least_flipped - least


@triton.jit
def _nearest_run(
    targets: tl.tensor,
    importance: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    entry_count: int,
    size: tl.constexpr,
    signs: tl.constexpr,
) -> tl.tensor:
    """Returns the nearest run that the format can store, for each column of a tile of [8, candidates]."""
    place = tl.arange(0, _RUN)[:, None]
    pulls = (targets if signs == _NO_SIGNS else tl.abs(targets)) * tl.load(importance + place) * -2
    is_odd = tl.sum((targets < 0).to(tl.int32), 0) % 2 == 1
    least_added = tl.where(is_odd & (signs == _EVEN_SIGNS), _INFINITY, -_INFINITY)
    flipped_part = tl.full(is_odd.shape, -1, tl.int32)
    picks = tl.zeros(targets.shape, tl.int32)
    flipped_picks = picks
    for part in tl.static_range(_RUN // size):
        best, flipped, added = _best_entries(pulls, part * size, lengths + part * entry_count, entries, entry_count, size)
        picks = tl.where(place // size == part, best[None, :], picks)
        flipped_picks = tl.where(place // size == part, flipped[None, :], flipped_picks)
        flipped_part = tl.where(added < least_added, part, flipped_part)
        least_added = tl.minimum(added, least_added)
    is_flipped = place // size == flipped_part[None, :]
    nearest = tl.load(entries + tl.where(is_flipped, flipped_picks, picks) * size + place % size)
    # Flip the cheapest sign to make the parity even.
    weakest = tl.argmax(tl.where(is_flipped, pulls * nearest, -_INFINITY), 0)
    nearest = tl.where(is_flipped & (place == weakest[None, :]), -nearest, nearest)
    return nearest if signs == _NO_SIGNS else tl.where(targets < 0, -nearest, nearest)


@triton.jit
def _round_runs(
    weights: tl.tensor,
    feedback: tl.tensor,
    grids: tl.tensor,
    columns: tl.tensor,
    upper: tl.tensor,
    costs: tl.tensor,
    importance: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    moves: tl.tensor,
    rows: int,
    all_columns: int,
    width: int,
    padded_rows: int,
    first_row: int,
    all_rows: int,
    groups: int,
    grid_size: int,
    most_count: int,
    entry_count: int,
    size: tl.constexpr,
    signs: tl.constexpr,
    span: tl.constexpr,
    move_count: tl.constexpr,
    tile_moves: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    matrix = program // rows
    weights += program * all_columns
    feedback += matrix * width * padded_rows + program % rows
    grids += (matrix * all_rows + first_row + program % rows) * groups
    upper += matrix * width * width
    place = tl.arange(0, span)
    move = 2 * tl.minimum(tl.arange(0, tile_moves), move_count - 1)
    for done in range(width // span):
        start = width - (done + 1) * span
        in_order = matrix * width + start
        column = tl.load(columns + in_order + place)
        own = tl.load(weights + column)
        grid = grids + tl.load(columns + in_order) // span
        step = tl.load(grid + 2 * grid_size)
        counts = tl.div_rn(tl.load(grid), step) + _WHOLE - _WHOLE + tl.load(moves + move)
        scales = tl.minimum(tl.maximum(counts, 1.0), most_count) * step
        offsets = scales * tl.div_rn(tl.load(grid + grid_size), tl.load(grid)) * tl.load(moves + move + 1)
        fed = tl.broadcast_to(_feedback(feedback, padded_rows, upper, width, start, span)[:, None], (span, tile_moves))
        rounded = tl.zeros_like(fed)
        losses = tl.zeros_like(scales)
        for runs_done in range(span // _RUN):
            low = span - (runs_done + 1) * _RUN
            pushes = fed
            targets = tl.zeros((_RUN, tile_moves), tl.float32)
            for count in range(_RUN):  # the errors that would leave no loss, if the run could take any values
                j = low + _RUN - 1 - count
                push = _row(pushes, j)
                target = tl.div_rn(_row(own[:, None], j) + push - offsets, scales)
                targets = tl.where(tl.arange(0, _RUN)[:, None] == j - low, target[None, :], targets)
                pushes -= push[None, :] * _shares(upper, width, start, j, span)
            own_lengths = lengths + (in_order + low) // size * entry_count
            run = _nearest_run(targets, importance + in_order + low, own_lengths, entries, entry_count, size, signs)
            for count in range(_RUN):
                j = low + _RUN - 1 - count
                value = _row(run, j - low) * scales + offsets
                error = _row(own[:, None], j) - value
                miss = _row(fed, j) + error
                losses += miss * miss * tl.load(costs + in_order + j)
                rounded = tl.where(place[:, None] == j, value[None, :], rounded)
                fed += error[None, :] * _shares(upper, width, start, j, span)
        is_best = tl.arange(0, tile_moves) == tl.argmin(losses, 0)
        best = tl.sum(tl.where(is_best[None, :], rounded, 0.0), 1)
        tl.debug_barrier()  # every thread has read the first scale
        tl.store(grid, tl.sum(tl.where(is_best, scales, 0.0), 0))
        tl.store(grid + grid_size, tl.sum(tl.where(is_best, offsets, 0.0), 0))
        tl.store(weights + column, best)
        tl.store(feedback + (start + place) * padded_rows, own - best)
