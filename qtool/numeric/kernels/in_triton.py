"""Triton kernels for CUDA. Each takes the arguments of its torch equivalent, and gives the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP
from qtool.numeric.format import SMALLEST_NORMAL

_TILE = 2048
"""The approximate number of values that one Triton program holds."""
_SMALLEST = tl.constexpr(SMALLEST_NORMAL)
_CAP = tl.constexpr(ERROR_CAP)
_WHOLE = tl.constexpr(1.5 * 2**23)
"""Adding this to a small float and subtracting it again rounds to the nearest integer, with ties to even."""


def round_columns(
    weights: Tensor,
    feedback: Tensor,
    lower: Tensor,
    scales: Tensor,
    offsets: Tensor,
    groups: Tensor,
    levels: Tensor,
    thresholds: Tensor,
    columns: range,
    fed: range,
) -> Tensor:
    (matrices, rows, all_columns) = weights.shape
    (tile_rows, tile_width) = _tile(len(columns))
    tensors = weights, feedback, lower, scales, offsets, groups, levels, thresholds
    places = rows, all_columns, columns.start, feedback.shape[2], fed.start, scales.shape[2], len(thresholds)
    sizes = len(columns), tile_rows, tile_width, len(thresholds).bit_length()
    launch(_round_columns, matrices * triton.cdiv(rows, tile_rows), *tensors, *places, *sizes)
    return weights


def weigh_choices(
    group: Tensor, feedback: Tensor, shares: Tensor, costs: Tensor, scales: Tensor, offsets: Tensor, levels: Tensor
) -> Tensor:
    width = group.shape[1]
    totals = group.new_empty(scales.shape)
    (tile_rows, tile_width) = _tile(width)
    thresholds = (levels[:-1] + levels[1:]) / 2
    tensors = group, feedback, shares, costs, scales, offsets, levels, thresholds, totals
    sizes = totals.numel(), scales.shape[1], len(thresholds), width, tile_rows, tile_width, len(thresholds).bit_length()
    launch(_weigh_choices, triton.cdiv(totals.numel(), tile_rows), *tensors, *sizes)
    return totals


def search_ranges(groups: Tensor, costs: Tensor, shrinks: Tensor, space: Any) -> Tensor:
    found = groups.new_empty(2, *groups.shape[:2])
    count = groups.shape[:2].numel()
    tile_groups, tile_width = _tile(groups.shape[2])
    limits = constants(space.limits, groups.device)  # as arguments, the smallest would be typed as fp64
    sizes = count, groups.shape[1], groups.shape[2], tile_groups, tile_width
    settings = len(shrinks), space.dropped_bits, space.top, space.symmetric
    launch(_search_ranges, triton.cdiv(count, tile_groups), groups, costs, shrinks, limits, found, *sizes, *settings)
    return found


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    rows, columns = codes.shape
    packed = codes.new_empty((rows, triton.cdiv(columns * bits, 8)), dtype=torch.uint8)
    sizes = packed.numel(), packed.shape[1], columns, bits, _TILE
    launch(_pack_bits, triton.cdiv(packed.numel(), _TILE), codes, packed, *sizes)
    return packed


def launch(kernel: Any, programs: int, *arguments: Any) -> None:
    dense = (each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    kernel[(programs,)](*dense, enable_fp_fusion=False)  # a fused multiply-add rounds differently from torch


def _tile(width: int) -> tuple[int, int]:
    tile_width = triton.next_power_of_2(width)
    return max(1, _TILE // tile_width), tile_width


@triton.jit
def _nearest_level(
    steps: tl.tensor, levels: tl.tensor, thresholds: tl.tensor, count: int, halvings: tl.constexpr
) -> tl.tensor:
    index = tl.zeros(steps.shape, tl.int32)
    for halving in tl.static_range(halvings):
        higher = index + (1 << (halvings - 1 - halving))
        index = tl.where(tl.load(thresholds + higher - 1, higher <= count, float("inf")) < steps, higher, index)
    return tl.load(levels + index)


@triton.jit
def _as_divisor(scale: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(scale) > _SMALLEST, scale, _SMALLEST)


@triton.jit
def _round_columns(
    weights: tl.tensor,
    feedback: tl.tensor,
    lower: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    groups: tl.tensor,
    levels: tl.tensor,
    thresholds: tl.tensor,
    rows: int,
    columns: int,
    start: int,
    fed_columns: int,
    fed_start: int,
    group_count: int,
    threshold_count: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    halvings: tl.constexpr,
) -> None:
    """Runs GPTQ over a panel of columns, from last to first. Each program keeps a few rows in registers."""
    program = tl.program_id(0).to(tl.int64)
    bundles = (rows + tile_rows - 1) // tile_rows
    matrix = program // bundles
    own_row = program % bundles * tile_rows + tl.arange(0, tile_rows)
    row = matrix * rows + own_row
    live = own_row < rows
    column = tl.arange(0, tile_width)
    places = row[:, None] * columns + start + column[None, :]
    inside = live[:, None] & (column[None, :] < width)
    errors = tl.load(weights + places, inside, 0.0)
    tile = errors + tl.load(feedback + row[:, None] * fed_columns + fed_start + column[None, :], inside, 0.0)
    for step in range(width):
        j = width - 1 - step
        is_here = column[None, :] == j
        in_order = matrix * columns + start + j
        value = tl.sum(tl.where(is_here, tile, 0.0), 1)
        weight = tl.sum(tl.where(is_here, errors, 0.0), 1)
        place = row * group_count + tl.load(groups + in_order)
        scale = tl.load(scales + place, live, 1.0)
        offset = tl.load(offsets + place, live, 0.0)
        steps = tl.div_rn(value - offset, _as_divisor(scale))
        error = weight - (_nearest_level(steps, levels, thresholds, threshold_count, halvings) * scale + offset)
        errors = tl.where(is_here, error[:, None], errors)
        tile += error[:, None] * tl.load(lower + in_order * columns + start + column, column < j, 0.0)[None, :]
    tl.store(weights + places, errors, inside)


@triton.jit
def _weigh_choices(
    group: tl.tensor,
    feedback: tl.tensor,
    shares: tl.tensor,
    costs: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    levels: tl.tensor,
    thresholds: tl.tensor,
    totals: tl.tensor,
    count: int,
    choices: int,
    threshold_count: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    halvings: tl.constexpr,
) -> None:
    """Computes a group's GPTQ loss for each candidate scale. A row of the tile is one candidate for one row."""
    place = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    column = tl.arange(0, tile_width)
    live = place < count
    row = place // choices
    places = row[:, None] * width + column[None, :]
    inside = live[:, None] & (column[None, :] < width)
    tile = tl.load(group + places, inside, 0.0) + tl.load(feedback + places, inside, 0.0)
    scale = tl.load(scales + place, live, 1.0)
    offset = tl.load(offsets + place, live, 0.0)
    inverse = tl.div_rn(1.0, _as_divisor(scale))
    total = tl.zeros_like(scale)
    for step in range(width):
        j = width - 1 - step
        value = tl.sum(tl.where(column[None, :] == j, tile, 0.0), 1)
        nearest = _nearest_level((value - offset) * inverse, levels, thresholds, threshold_count, halvings)
        rounded = nearest * scale + offset
        miss = value - rounded
        error = tl.load(group + row * width + j, live, 0.0) - rounded
        total += miss * miss * tl.load(costs + j)
        tile += error[:, None] * tl.load(shares + j * width + column, column < j, 0.0)[None, :]
    tl.store(totals + place, total, live)


@triton.jit
def _as_stored(scale: tl.tensor, least: tl.tensor, least_normal: tl.tensor, dropped_bits: tl.constexpr) -> tl.tensor:
    """Rounds fp32 scales to the nearest value of a narrower float type, with ties to even."""
    stored = scale
    if dropped_bits > 0:
        pattern = scale.to(tl.int32, bitcast=True)
        pattern += (1 << (dropped_bits - 1)) - 1 + ((pattern >> dropped_bits) & 1)
        stored = (pattern >> dropped_bits << dropped_bits).to(tl.float32, bitcast=True)
    subnormal = (tl.div_rn(tl.minimum(scale, least_normal), least) + _WHOLE - _WHOLE) * least
    return tl.where(scale < least_normal, subnormal, stored)


@triton.jit
def _search_ranges(
    groups: tl.tensor,
    costs: tl.tensor,
    shrinks: tl.tensor,
    limits: tl.tensor,
    found: tl.tensor,
    count: int,
    in_a_row: int,
    width: tl.constexpr,
    tile_groups: tl.constexpr,
    tile_width: tl.constexpr,
    shrink_count: tl.constexpr,
    dropped_bits: tl.constexpr,
    top: tl.constexpr,
    symmetric: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * tile_groups + tl.arange(0, tile_groups)
    column = tl.arange(0, tile_width)
    live = (group < count)[:, None] & (column < width)[None, :]
    values = tl.load(groups + group[:, None] * width + column[None, :], live, 0.0)
    cost = tl.load(costs + (group % in_a_row)[:, None] * width + column[None, :], live, 0.0)
    least = tl.load(limits + 2)
    greatest = tl.load(limits + 3)
    least_normal = tl.load(limits + 4)
    low = tl.minimum(tl.min(values, 1), 0.0)
    high = tl.maximum(tl.max(values, 1), 0.0)
    up = high * tl.load(limits)
    down = -low * tl.load(limits + 1)
    step = tl.maximum(up, down) if symmetric else up + down
    best = tl.zeros_like(step) + float("inf")
    best_scale = tl.zeros_like(step)
    best_zero = tl.zeros_like(step)
    for index in range(shrink_count):
        wanted = tl.minimum(tl.maximum(step * tl.load(shrinks + index), least), greatest)
        scale = _as_stored(wanted, least, least_normal, dropped_bits)
        steps = values * tl.div_rn(1.0, scale)[:, None]
        relative = tl.div_rn(scale, tl.maximum(step, least))
        below = tl.floor(top / 2 - tl.div_rn((high + low) * 0.5, scale))
        for side in tl.static_range(1 if symmetric else 2):
            zero = tl.zeros_like(step) + (top + 1) // 2 if symmetric else tl.minimum(tl.maximum(below + side, 0.0), top)
            nearest = tl.minimum(tl.maximum(steps, -zero[:, None]), top - zero[:, None]) + _WHOLE - _WHOLE
            charges = tl.minimum((nearest - steps) * (nearest - steps) * cost, _CAP).to(tl.int32)
            error = tl.sum(charges.to(tl.int64), 1).to(tl.float32) * (relative * relative)
            best_scale = tl.where(error < best, scale, best_scale)
            best_zero = tl.where(error < best, zero, best_zero)
            best = tl.where(error < best, error, best)
    tl.store(found + group, best_scale, group < count)
    tl.store(found + count + group, best_zero, group < count)


@triton.jit
def _pack_bits(
    codes: tl.tensor, packed: tl.tensor, count: int, in_a_row: int, columns: int, bits: tl.constexpr, tile: tl.constexpr
) -> None:
    """Packs codes into a bit stream. Each output byte gathers the codes that overlap it."""
    place = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    row = place // in_a_row
    first_bit = place % in_a_row * 8
    stream = tl.zeros_like(place)
    for index in tl.static_range(7 // bits + 2):
        column = first_bit // bits + index
        code = tl.load(codes + row * columns + column, (place < count) & (column < columns), 0)
        stream |= code.to(tl.int64) << index * bits
    tl.store(packed + place, (stream >> first_bit % bits).to(tl.uint8), place < count)
