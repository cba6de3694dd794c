"""Triton kernels for CUDA. Each takes the arguments of its torch equivalent, and gives the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.error_costs import ERROR_CAP

_TILE = 2048
"""The approximate number of values that one Triton program holds."""
_CAP = tl.constexpr(ERROR_CAP)
_WHOLE = tl.constexpr(1.5 * 2**23)
"""Adding this to a small float and subtracting it again rounds to the nearest integer, with ties to even."""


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
