"""Compensation across a layer's rows as well as its columns, as in YAQA (Tseng et al.).

The model's predictions depend far more on some combinations of a layer's outputs than on others. Rows are rounded a
few at a time, and the rows that remain cancel the part of their error that matters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.methods.cholesky import Factor, solve_lower, spans
from qtool.methods.gptq.algorithm import Sweep, encoded, fit_grids
from qtool.numeric.format import Format, Grid, Quantized
from qtool.numeric.products import product

_BANDS = 16  # the rows of a band are rounded together, and cannot compensate for each other


def round_yaqa(targets: Tensor, inputs: Factor, outputs: Factor, formats: Sequence[Format]) -> list[Quantized]:
    """Rounds as GPTQ does, and also compensates across rows. The matrices share the one factor in `outputs`."""
    order = outputs.order[0]
    in_order = outputs.inverse_order[0]
    lower = outputs.lower[0]
    rows = targets.shape[1]
    grids = [_with_rows(grid, order) for grid in fit_grids(targets, inputs, formats)]
    sweep = Sweep(inputs, formats, grids, rows)
    errors = inputs.ordered(targets[:, order])
    for band in spans(rows, -(-rows // _BANDS))[::-1]:
        shares = solve_lower(lower[band, band], lower[band.stop :, band], left=False)
        feedback = product(shares.T.expand(len(targets), -1, -1), errors[:, band.stop :])
        moved = (errors[:, band] + feedback).contiguous()
        sweep.round(moved, band)
        torch.sub(moved, feedback, out=errors[:, band])
    errors = inputs.unordered(errors)
    errors = errors[:, in_order]
    return encoded(errors.neg_().add_(targets), formats, [_with_rows(grid, in_order) for grid in grids])


def _with_rows(grid: Grid, rows: Tensor) -> Grid:
    return {name: part[rows] for name, part in grid.items()}
