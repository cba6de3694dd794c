"""RTN: rounds each weight to the nearest point of its group's grid."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtool.methods.cholesky import LEAST_DAMPING, factorize
from qtool.methods.factor import spans
from qtool.methods.gptq.algorithm import round_matrix
from qtool.methods.log import Log
from qtool.methods.stack import Stack
from qtool.methods.stage import Needs, Rounding
from qtool.methods.statistics.statistics import Statistics
from qtool.numeric.format import Format, Grid, Quantized


class NearestRounding(Rounding):
    """RTN (round to nearest). It needs no data, but clips each group's range by any Hessians that are collected."""

    needs = Needs.NOTHING

    def round(self, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log) -> dict[str, Quantized]:
        rounded = {}
        for index, seen in enumerate(statistics):
            hessian = seen.hessian if seen else None
            for stack in stacks:
                rounded[stack.names[index]] = round_nearest(stack.weights[index], hessian, stack.formats[index])
        return rounded


def round_nearest(weight: Tensor, hessian: Tensor | None, format: Format) -> Quantized:
    """Rounds a matrix with RTN. With a Hessian, each group's range is clipped to minimize the layer's output error."""
    if hessian is None:
        return format.quantize(weight)
    weight = weight.float().contiguous()
    if format.run_width > 1:
        # An i-quant's scales and codes are searched together. With a diagonal Hessian, GPTQ is that search alone.
        factor = factorize(hessian.diagonal().diag(), LEAST_DAMPING, [format], overwrite=True)
        return round_matrix(weight, factor, format)
    return format.quantize(weight, _best_clipping(weight, hessian, format))


def _best_clipping(weight: Tensor, hessian: Tensor, format: Format) -> Grid:
    width = format.group_width(weight.shape[1])
    on_diagonal = (hessian[span, span] for span in spans(len(hessian), width))
    blocks = torch.stack([pad(block, (0, width - len(block)) * 2) for block in on_diagonal])

    def output_error(grid: Grid) -> Tensor:
        errors = format.grouped(format.residual(weight, grid)).transpose(0, 1)
        return torch.bmm(errors, blocks).mul_(errors).sum(-1).T

    best = format.fit(weight, hessian.diagonal())
    least = output_error(best)
    for grid in format.clipped_grids(weight):
        error = output_error(grid)
        better = error < least
        least = error.where(better, least)
        best = {name: grid[name].where(better, kept) for name, kept in best.items()}
    return best
