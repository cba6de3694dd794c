"""Compensation across a layer's rows as well as its columns, as in YAQA (Tseng et al.).

The model's predictions depend far more on some combinations of a layer's outputs than on others. Rows are rounded a
few at a time, and the rows that remain cancel the part of their error that matters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.methods.cholesky import DenseFactor, solve_lower
from qtool.methods.factor import Factor, spans
from qtool.methods.gptq.algorithm import Sweep
from qtool.numeric.format import Format, Quantized

_BANDS = 16  # the rows of a band are rounded together, and cannot compensate for each other


def round_yaqa(targets: Tensor, inputs: Factor, outputs: DenseFactor, formats: Sequence[Format]) -> list[Quantized]:
    """Rounds as GPTQ does, and also compensates across rows. The matrices share the one factor in `outputs`."""
    lower = outputs.lower[0]
    rows = targets.shape[1]
    sweep = Sweep(targets, inputs, formats)
    sweep.order_rows(outputs.order[0])
    errors = targets[:, outputs.order[0]]
    for band in spans(rows, -(-rows // _BANDS))[::-1]:
        shares = solve_lower(lower[band, band], lower[band.stop :, band], left=False)
        moved = torch.baddbmm(errors[:, band], shares.T.expand(len(targets), -1, -1), errors[:, band.stop :])
        sweep.round(moved, range(band.start, band.stop))
        errors[:, band].sub_(moved)
    sweep.order_rows(outputs.inverse_order[0])
    return sweep.encoded(errors[:, outputs.inverse_order[0]].neg_().add_(targets))
