"""GPTQ (Frantar et al.) with act-order, on a stack of matrices. Recipes call it compensated rounding.

Columns are rounded one by one, and each error is pushed onto the columns that remain. Groups stay contiguous in the
result, so the layouts need no column order. Most formats fix every group's grid first. In those with short groups, a
grid fits well largely by luck, which is lost once GPTQ moves the weights. So they are rounded a group at a time, and
each group tries several grids when its turn comes. An i-quant rounds a run of columns at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.methods.factor import Factor
from qtool.methods.stack import stacked
from qtool.numeric.format import Format, Quantized
from qtool.numeric.panel_rounding import Panel, PanelRounder, padded, relative_costs
from qtool.numeric.scale_search import ScaleSearch


def round_gptq(targets: Tensor, factor: Factor, formats: Sequence[Format]) -> list[Quantized]:
    """Rounds fp32 [matrices, rows, columns] with GPTQ. The formats must agree in their levels and their groups."""
    sweep = Sweep(targets, factor, formats)
    rounded = targets.clone(memory_format=torch.contiguous_format)
    sweep.round(rounded, range(targets.shape[1]))
    return sweep.encoded(rounded)


def round_matrix(target: Tensor, factor: Factor, format: Format) -> Quantized:
    return round_gptq(target[None], factor, [format])[0]


class Sweep:
    """GPTQ's pass over the columns of a stack of matrices, which holds their scales."""

    def __init__(self, targets: Tensor, factor: Factor, formats: Sequence[Format]) -> None:
        self._factor = factor
        self._formats = formats
        width = formats[0].group_width(targets.shape[2])
        search = formats[0].scale_search if width in factor.whole_groups else None
        assert search or formats[0].run_width == 1, "the factor was not made for this format"
        matrices = list(zip(formats, targets, factor.importance, strict=True))
        self._fixed = [] if search else [format.fit(*each) for format, *each in matrices]
        if search:
            grids = [format.start_search(*each) for format, *each in matrices]
        else:
            pairs = zip(formats, self._fixed, strict=True)
            grids = [torch.stack(format.scales_and_offsets(grid, targets.shape[1]) * 2) for format, grid in pairs]
        self._grids = stacked(grids).transpose(0, 1).contiguous()
        search = search or ScaleSearch()
        search = search._replace(limits=search.limits._replace(with_feedback=factor.has_local_feedback))
        costs = relative_costs(factor.pivots)
        self._rounders = []
        for span in reversed(factor.panels):
            parts = factor.order[:, span], factor.corner(span).mT, costs[:, span]
            panel = Panel(*(part.contiguous() for part in parts))
            self._rounders.append((span, PanelRounder(formats[0], search, panel, width)))

    def order_rows(self, order: Tensor) -> None:
        """Permutes the rows of the scales, for a caller that rounds the rows in another order."""
        self._grids = self._grids[:, :, order].contiguous()

    def round(self, weights: Tensor, rows: range) -> None:
        """Overwrites contiguous `weights`, which are these rows of the matrices, with their rounded values."""
        errors = self._factor.no_errors(padded(len(rows)))
        for span, rounder in self._rounders:
            feedback = self._factor.feedback(errors, span)
            rounder.round(weights, feedback, self._grids, rows)
            self._factor.add_errors(errors, span, feedback)

    def encoded(self, rounded: Tensor) -> list[Quantized]:
        """Returns the codes and scales of the matrices, given all their rounded rows."""
        if self._fixed:
            return [format.quantize(*each) for format, *each in zip(self._formats, rounded, self._fixed, strict=True)]
        grids = self._grids.unbind(1)
        return [format.end_search(*each) for format, *each in zip(self._formats, rounded, grids, strict=True)]
