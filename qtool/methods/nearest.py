"""Round each weight to the nearest point of its group's grid."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtool.methods.experts import expert_moments
from qtool.methods.log import Shortfall
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.model.effort import Effort, Workload
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.format import Format, Grid, Quantized


class NearestRounding(Stage):
    """It needs no data, and clips each group's range by the data that other stages ask for."""

    needs = Needs.NOTHING

    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.rounding_bytes)

    def effort(self, work: Workload) -> Effort:
        clipping = work.for_each_weight(6000) if work.has_hessians else Effort()
        return work.for_each_weight(600) + clipping

    def prepare(self, task: BlockTask, state: BlockState) -> BlockState:
        """Experts are never transformed, and are too many for their Hessians to be kept until later."""
        rounded = dict(state.rounded)
        for weights, (fitted, held_out) in expert_moments(task, state.block, task.data.float_stream):
            hessian = fitted.absorb(held_out).hessian
            rounded |= {name: round_nearest(weight, hessian, task.formats[name]) for name, weight in weights.items()}
        task.data.scratch.clear()
        return replace(state, rounded=rounded)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        return round_remaining(task, state)


def round_remaining(task: BlockTask, state: BlockState) -> BlockState:
    """The block's layers that have a format and no codes yet."""
    rounded = dict(state.rounded)
    for name, format in task.formats.items():
        layer = task.layers[name]
        if name in rounded or layer.weight_key not in state.block.tensors:
            continue
        hessian = state.hessians.get(name)
        was_measured = bool(task.needs & (Needs.HESSIANS | Needs.QUANTIZED_STREAM))
        if task.calibration and was_measured and hessian is None and layer.kind != "embedding":
            task.log.fall_short([name], Shortfall.UNREACHED)
        rounded[name] = round_nearest(layer.oriented(state.block.tensors[layer.weight_key]).detach(), hessian, format)
    return replace(state, rounded=rounded)


def round_nearest(weight: Tensor, hessian: Tensor | None, format: Format) -> Quantized:
    """With a Hessian, each group's range is clipped to suit the layer's output and not its weights."""
    if hessian is None:
        return format.quantize(weight)
    weight = weight.float().contiguous()
    return format.quantize(weight, _best_clipping(weight, hessian, format))


def _best_clipping(weight: Tensor, hessian: Tensor, format: Format) -> Grid:
    width = format.group_width(weight.shape[1])
    blocks = torch.stack([_diagonal_block(hessian, start, width) for start in range(0, len(hessian), width)])

    def output_error(grid: Grid) -> Tensor:
        lost = format.grouped(format.residual(weight, grid)).transpose(0, 1)
        return torch.bmm(lost, blocks).mul_(lost).sum(-1).T

    best = format.fit(weight, hessian.diagonal())
    least = output_error(best)
    for grid in format.clipped_grids(weight):
        error = output_error(grid)
        better = error < least
        least = error.where(better, least)
        best = {name: grid[name].where(better, kept) for name, kept in best.items()}
    return best


def _diagonal_block(hessian: Tensor, start: int, width: int) -> Tensor:
    block = hessian[start : start + width, start : start + width]
    return pad(block, (0, width - len(block), 0, width - len(block)))
