"""Round each weight to the nearest point of its group's grid."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtool.numeric.format import Format, Grid, Quantized


def round_nearest(weight: Tensor, hessian: Tensor | None, number: Format) -> Quantized:
    """With a Hessian, each group's range is clipped to suit the layer's output and not its weights."""
    if hessian is None:
        return number.quantize(weight)
    weight = weight.float().contiguous()
    return number.quantize(weight, _best_clipping(weight, hessian, number))


def _best_clipping(weight: Tensor, hessian: Tensor, number: Format) -> Grid:
    width = number.group_width(weight.shape[1])
    blocks = torch.stack([_diagonal_block(hessian, start, width) for start in range(0, len(hessian), width)])

    def output_error(grid: Grid) -> Tensor:
        lost = number.grouped(number.residual(weight, grid)).transpose(0, 1)
        return torch.bmm(lost, blocks).mul_(lost).sum(-1).T

    best = number.fit(weight, hessian.diagonal())
    least = output_error(best)
    for grid in number.clipped_grids(weight):
        error = output_error(grid)
        better = error < least
        least = error.where(better, least)
        best = {name: grid[name].where(better, kept) for name, kept in best.items()}
    return best


def _diagonal_block(hessian: Tensor, start: int, width: int) -> Tensor:
    block = hessian[start : start + width, start : start + width]
    return pad(block, (0, width - len(block), 0, width - len(block)))
