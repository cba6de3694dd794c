"""The column loop for a CUDA device. It has run only in Triton's interpreter, so QTOOL_TRITON=1 must ask for it."""

import triton
import triton.language as tl
from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL

_ROWS_IN_A_PROGRAM = 16


def round_panel(
    panel: Tensor, factor: Tensor, scales: Tensor, offsets: Tensor, levels: Tensor, thresholds: Tensor
) -> None:
    rows, width = panel.shape
    inputs = (tensor.contiguous() for tensor in (factor, scales, offsets, levels, thresholds))
    sizes = _ROWS_IN_A_PROGRAM, triton.next_power_of_2(width), len(thresholds).bit_length()
    # A fused multiply-add would round otherwise than the torch twin does.
    _round_columns[(triton.cdiv(rows, _ROWS_IN_A_PROGRAM),)](
        panel, *inputs, rows, len(thresholds), SMALLEST_NORMAL, width, *sizes, enable_fp_fusion=False
    )


@triton.jit
def _round_columns(
    panel: tl.tensor,
    factor: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    levels: tl.tensor,
    thresholds: tl.tensor,
    rows: int,
    threshold_count: int,
    smallest: float,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    halvings: tl.constexpr,
) -> None:
    """Each program keeps a few whole rows in registers, from the first column to the last."""
    row, column = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.arange(0, tile_width)
    live = row < rows
    tile = tl.load(panel + row[:, None] * width + column[None, :], live[:, None] & (column[None, :] < width), 0.0)
    for j in range(width):
        value, place = tl.sum(tl.where(column[None, :] == j, tile, 0.0), 1), row * width + j
        scale, offset = tl.load(scales + place, live, 1.0), tl.load(offsets + place, live, 0.0)
        steps = tl.div_rn(value - offset, tl.where(tl.abs(scale) > smallest, scale, smallest))
        level_index = tl.zeros_like(row)
        for halving in tl.static_range(halvings):
            higher = level_index + (1 << (halvings - 1 - halving))
            level_index = tl.where(
                tl.load(thresholds + higher - 1, higher <= threshold_count, float("inf")) < steps, higher, level_index
            )
        rounded = tl.load(levels + level_index) * scale + offset
        error = tl.div_rn(value - rounded, tl.load(factor + j * width + j))
        tl.store(panel + place, rounded, live)
        tile -= error[:, None] * tl.load(factor + j * width + column, column < width, 0.0)[None, :]
