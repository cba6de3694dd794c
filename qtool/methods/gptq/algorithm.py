"""GPTQ (Frantar et al.) with act-order, on a stack of matrices. Recipes call it compensated rounding.

Columns are rounded one by one, and each error is pushed onto the columns that remain. Groups stay contiguous in the
result, so the layouts need no column order. Most formats fix every group's grid first. In those with short groups, a
grid fits well largely by luck, which is lost once GPTQ moves the weights. So they are rounded a group at a time, and
each group tries several grids when its turn comes. An i-quant rounds a run of columns at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.methods.cholesky import BLOCK, PANEL, Factor, spans
from qtool.numeric import iquant_rounding, level_rounding
from qtool.numeric.constants import on_device
from qtool.numeric.format import Format, Grid, Quantized
from qtool.numeric.products import add_product, product


def round_gptq(targets: Tensor, factor: Factor, formats: Sequence[Format]) -> list[Quantized]:
    """Rounds fp32 [matrices, rows, columns] with GPTQ. The formats must agree in their levels and their groups."""
    grids = fit_grids(targets, factor, formats)
    errors = factor.ordered(targets)
    Sweep(factor, formats, grids, targets.shape[1]).round(errors)
    errors = factor.unordered(errors)
    return encoded(errors.neg_().add_(targets), formats, grids)


def round_matrix(target: Tensor, factor: Factor, format: Format) -> Quantized:
    return round_gptq(target[None], factor, [format])[0]


def fit_grids(targets: Tensor, factor: Factor, formats: Sequence[Format]) -> list[Grid]:
    return [format.fit(*each) for format, *each in zip(formats, targets, factor.importance, strict=True)]


def encoded(rounded: Tensor, formats: Sequence[Format], grids: Sequence[Grid]) -> list[Quantized]:
    return [format.quantize(matrix, grid) for format, matrix, grid in zip(formats, rounded, grids, strict=True)]


class Sweep:
    """GPTQ's pass over the columns. If a format offers several grids for a group, the best is written to `grids`."""

    def __init__(self, factor: Factor, formats: Sequence[Format], grids: Sequence[Grid], rows: int) -> None:
        self._factor = factor
        self._formats = formats
        self._grids = grids
        self._width = formats[0].group_width(factor.order.shape[1])
        self._groups = factor.order // self._width
        self._chooses = formats[0].has_choices and self._width in factor.whole_groups
        self._host_groups = self._groups[:, :: self._width].tolist() if self._chooses else []
        pairs = (format.scales_and_offsets(grid, rows) for format, grid in zip(formats, grids, strict=True))
        self._scales, self._offsets = map(torch.stack, zip(*pairs, strict=True))
        self._levels = on_device(formats[0].sorted_levels, factor.order.device)
        self._thresholds = level_rounding.midpoints(self._levels)
        self._codebook = formats[0].codebook(factor.order.device) if formats[0].run_width > 1 else None
        assert self._chooses or self._codebook is None, "the factor was not made for this format"

    def round(self, weights: Tensor, rows: slice = slice(None)) -> None:
        """Rounds these rows of the matrices, whose columns are in act-order, and overwrites W with the error W - Q."""
        lower = self._factor.lower
        columns = weights.shape[2]
        # On a CPU a product is the faster way to push errors on. On a GPU it is the launches that cost.
        panel_width = PANEL if weights.is_cpu else BLOCK
        for block in spans(columns, BLOCK)[::-1]:
            feedback = product(weights[..., block.stop :], lower[:, block.stop :, block])
            for panel in spans(block.stop, panel_width, block.start)[::-1]:
                _add_feedback(feedback, block.start, weights, lower, slice(panel.stop, block.stop), panel)
                if not self._chooses:
                    self._round_span(weights, feedback, block.start, panel, rows)
                    continue
                for group in spans(panel.stop, self._width, panel.start)[::-1]:
                    _add_feedback(feedback, block.start, weights, lower, slice(group.stop, panel.stop), group)
                    self._choose(weights[..., group], feedback[..., _within(group, block.start)], group, rows)
                    if self._codebook is None:
                        self._round_span(weights, feedback, block.start, group, rows)

    def _round_span(self, weights: Tensor, feedback: Tensor, block_start: int, span: slice, rows: slice) -> None:
        grids = self._scales[:, rows], self._offsets[:, rows], self._groups, self._levels, self._thresholds
        places = range(span.start, span.stop), range(span.start - block_start, span.stop - block_start)
        level_rounding.round_panel(weights, feedback, self._factor.lower, *grids, *places)

    def _choose(self, weights: Tensor, feedback: Tensor, span: slice, rows: slice) -> None:
        """Picks each row's best grid for one group. For an i-quant, that rounds the group too."""
        for index, (format, whole_grid) in enumerate(zip(self._formats, self._grids, strict=True)):
            group = self._host_groups[index][span.start // self._width]
            grid = {name: part[rows] for name, part in whole_grid.items()}
            choices = format.choices(grid, group)
            factor = self._factor.lower[index, span, span], self._factor.pivots[index, span]
            problem = weights[index], feedback[index], *factor, choices
            if self._codebook is None:
                best = level_rounding.best_choices(*problem, self._levels)
            else:
                values, best = iquant_rounding.round_group(*problem, self._codebook)
                weights[index] -= values
            for name, part in choices.parts.items():
                grid[name][:, format.place_of_group(group)] = part.gather(1, best)[:, 0]
            self._scales[index, rows, group] = choices.scales.gather(1, best)[:, 0]
            self._offsets[index, rows, group] = choices.offsets.gather(1, best)[:, 0]


def _add_feedback(feedback: Tensor, block_start: int, errors: Tensor, lower: Tensor, done: slice, span: slice) -> None:
    """Adds the compensation for the errors of the `done` columns to the feedback of the columns in `span`."""
    if done.start < done.stop:
        add_product(feedback[..., _within(span, block_start)], errors[..., done], lower[:, done, span])


def _within(span: slice, start: int) -> slice:
    return slice(span.start - start, span.stop - start)
