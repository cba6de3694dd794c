"""Compensation across a layer's rows as well as its columns, as in YAQA (Tseng et al.).

The model's predictions depend far more on some combinations of a layer's outputs than on others. Rows are rounded a
few at a time, and the rows that remain cancel the part of their error that matters.
"""

import torch
from torch import Tensor

from qtool.methods.cholesky import Factor
from qtool.methods.gptq.algorithm import round_gptq
from qtool.numeric.format import Format, Quantized

_BANDS = 16
"""The rows of a band are rounded together, and cannot make up for each other."""


def round_yaqa(target: Tensor, inputs: Factor, outputs: Factor, format: Format) -> Quantized:
    errors = target[outputs.order]
    whole_grid = format.fit(target, inputs.importance) if format.spans_rows else {}
    bands: list[Quantized] = []
    for span in outputs.spans(-(-len(target) // _BANDS)):
        corrected = errors[span] + outputs.correction(errors.T, span).T
        own_grid = {name: part[outputs.order[span]] for name, part in whole_grid.items()}
        bands.insert(0, round_gptq(corrected.contiguous(), inputs, format, own_grid))
        errors[span] -= bands[0].decode()
    in_order = outputs.inverse_order
    grid = {part: torch.cat([band.grid[part] for band in bands])[in_order] for part in format.grid_parts}
    return Quantized(format, torch.cat([band.codes for band in bands])[in_order], whole_grid or grid)
