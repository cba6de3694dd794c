"""Compensation across a layer's rows as well as its columns, as in YAQA (Tseng et al.).

The model's predictions depend far more on some combinations of a layer's outputs than on others. Rows are rounded a
few at a time, and the rows that remain cancel the part of their error that matters.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.gptq import Factor, attempt_factors, factorize, round_gptq
from qtool.methods.gradients import NoGradient, needing_gradients
from qtool.methods.guide import Guide, tempered
from qtool.methods.log import Shortfall
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.model.block import Block, float_leaves
from qtool.model.effort import Effort, Workload
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.format import Format, Quantized
from qtool.numeric.products import Gram, cross
from qtool.numeric.sampling import spread

_SURVEYED_BATCHES = 8
_DAMPINGS = (0.25, 1.0, 5.0)
_WORTHWHILE = 0.97
_BANDS = 16
"""The rows of a band are rounded together, and cannot make up for each other."""


class YaqaHessians(Stage):
    """Finds the Hessians over layers' outputs, which GPTQ's stage then rounds with.

    They come from the guide where there is one, and otherwise, if the recipe asks, from the block alone.
    """

    needs = Needs.DATA | Needs.QUANTIZED_STREAM

    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.calibrating_bytes, 2 * sizes.stream_bytes)

    def effort(self, work: Workload) -> Effort:
        hidden = work.sizes.hidden_size
        return Effort(in_fp32=30 * hidden**3 + 1e5 * hidden**2)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        state.hessians.clear()  # the transforms are done with them, and they are large
        ran = (layer.name for readers in task.wiring.readers for layer in readers if layer.name in task.formats)
        names = [name for name in ran if task.formats[name].group_rows == 1]
        if task.data.guide:
            found = {name: _guided_factor(task.data.guide, task, state, name) for name in names}
            return replace(state, output_factors={name: factor for name, factor in found.items() if factor})
        if self.settings.two_sided:
            # A layer that adds to the residual stream has none: within the block, all its outputs count alike.
            names = [name for name in names if name not in task.wiring.writers]
            with needing_gradients(task.log, names, Shortfall.NO_YAQA):
                return replace(state, output_factors=_factors_within_a_block(task, state.block, names))
        return state


def _guided_factor(guide: Guide, task: BlockTask, state: BlockState, name: str) -> Factor | None:
    """With the damping that does best on the last quarter of the tokens. None if no damping gains there."""
    device = state.block.tensors[task.layers[name].weight_key].device
    if (gradients := guide.gradients(name, device)) is None:
        return None
    rows = tempered(gradients.float() * state.output_divisors.get(name, 1))
    fitted, held_out = rows.tensor_split([len(rows) - len(rows) // 4])
    gram = Gram(rows.shape[1], device)
    gram.add(fitted)
    hessian = gram.total()
    losses = [
        factor.left_after_feedback(held_out).where(is_sound, torch.inf)
        for factor, is_sound in attempt_factors(hessian, _DAMPINGS)
    ]
    without = _WORTHWHILE * held_out.square().sum()
    best = (None, *_DAMPINGS)[int(torch.stack([without, *losses]).nan_to_num(torch.inf).argmin())]
    return factorize(hessian.add_(cross(held_out, held_out)), best) if best else None


@torch.enable_grad()
def _factors_within_a_block(task: BlockTask, block: Block, names: Collection[str]) -> dict[str, Factor]:
    """From GᵀG, where G is the gradient at a layer's output of a random projection of the block's."""
    flow = task.data.float_stream
    block, modules = flow.prepared(block), block.submodules()
    grams = {name: Gram(task.layers[name].rows, block.tensors[task.layers[name].weight_key].device) for name in names}
    generator = torch.Generator().manual_seed(task.data.seed)
    watched: list[tuple[str, Tensor]] = []

    def watch(name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        watched.append((name, output.requires_grad_()))
        return output.clone()  # for the model to change in place

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(modules[name].register_forward_hook(partial(watch, name)))
        for batch in flow.batches[spread(len(flow.batches), _SURVEYED_BATCHES)]:
            outputs = [output for output in float_leaves(block.run(flow.call(batch))) if output.requires_grad]
            if watched and not outputs:
                raise NoGradient("its output is detached")
            if outputs:
                directions = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
                gradients = torch.autograd.grad(outputs, [o for _, o in watched], directions, materialize_grads=True)
                for (name, _), gradient in zip(watched, gradients, strict=True):
                    grams[name].add(tempered(gradient))
            watched.clear()
    factors = {name: factorize(grams.pop(name).total(), _DAMPINGS[0]) for name in names}
    return {name: factor for name, factor in factors.items() if factor}


def round_yaqa(target: Tensor, inputs: Factor, outputs: Factor, format: Format) -> Quantized:
    lost = target[outputs.order]
    whole_grid = format.fit(target, inputs.importance) if format.spans_rows else {}
    bands: list[Quantized] = []
    for span in outputs.spans(-(-len(target) // _BANDS)):
        corrected = lost[span] + outputs.correction(lost.T, span).T
        own_grid = {name: part[outputs.order[span]] for name, part in whole_grid.items()}
        bands.insert(0, round_gptq(corrected.contiguous(), inputs, format, own_grid))
        lost[span] -= bands[0].decode()
    places = outputs.places
    grid = {part: torch.cat([band.grid[part] for band in bands])[places] for part in format.grid_parts}
    return Quantized(format, torch.cat([band.codes for band in bands])[places], whole_grid or grid)
