"""What rounding errors in each linear layer add to the whole model's KL, from one backward pass.

With G the gradient of a Fisher probe at a layer's weight, independent errors E in its rows cost half the sum of
(G[row] · E[row])² for each token. GPTQ leaves E = noise · L⁻¹, so the noise of a column costs the square of that column
of G · L⁻ᵀ. A few random sums of G's rows have the same squares on average, and take the place of G.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.progress import tracked
from qtool.methods.cholesky import Factor, factorize, solve_lower
from qtool.methods.fisher.gradients import fisher_probe, random_signs
from qtool.methods.statistics.hessians import gather_hessians
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream, micro_batches
from qtool.model.streaming.tape import Tape
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.model.trace import first_argument, trace_graph
from qtool.numeric.sampling import evenly

_SUMS = 64
_SUMS_FOR_AN_EXPERT = 4
"""Experts are judged a whole stack at a time, which evens out their noise."""
EXPERTS_WITH_HESSIANS = 8
"""Of a stack. GPTQ is taken to gain as much in the others, whose Hessians would fill the memory."""
TOKENS_AT_ONCE = 512
_DAMPING = 0.25
_CPU = torch.device("cpu")


def error_prices(
    skeleton: Skeleton,
    weights: Weights,
    wanted: Collection[str],
    ids: Tensor,
    calibration: Tensor | None,
    store: ActivationStore,
) -> dict[str, Tensor]:
    """For each wanted layer that runs inside a block, and each of its columns: the KL if the column's squared errors
    were as large as the mean squared weight of their rows. With `calibration` windows, it is the KL under GPTQ.
    """
    _sum_gradients(skeleton, weights, wanted, ids, store)
    sums = (name for name in wanted if f"sums-{name}" in store)
    prices = {name: store.get(f"sums-{name}", _CPU).square().sum(0) for name in sums}
    if calibration is not None:
        stacks = _stacks(skeleton, prices)
        sampled = {name for stack in stacks for name in evenly(stack, EXPERTS_WITH_HESSIANS)}
        compensated = _compensated(skeleton, weights, sampled, calibration, store)
        for stack in stacks:
            known = [name for name in stack if name in compensated]
            before, after = (sum(float(each[name].sum()) for name in known) for each in (prices, compensated))
            prices |= {name: compensated.get(name, prices[name] * (after / before if before else 1)) for name in stack}
    store.clear()
    return {name: by_column / (2 * ids.numel()) for name, by_column in prices.items()}


def _stacks(skeleton: Skeleton, prices: Mapping[str, Tensor]) -> list[list[str]]:
    """The same layer of a module's experts, the costliest first. Any other layer is a stack of one."""
    stacks: dict[str, list[str]] = {}
    for name in sorted(prices, key=lambda name: -float(prices[name].sum())):
        stacks.setdefault(skeleton.layers[name].stack_pattern, []).append(name)
    return list(stacks.values())


def _sum_gradients(
    skeleton: Skeleton, weights: Weights, wanted: Collection[str], ids: Tensor, store: ActivationStore
) -> None:
    generator = torch.Generator().manual_seed(0)
    tape = Tape.start(skeleton, weights, micro_batches(ids, TOKENS_AT_ONCE), store)
    for block in tape.blocks_in_reverse(partial(fisher_probe, generator)):
        layers = [skeleton.layers[each] for each in block.submodules() if each in wanted]
        for layer, sums in _sums_in_block(tape, block, layers, generator).items():
            store.put(f"sums-{layer.name}", sums)
        del block  # before the next loads


def _sums_in_block(tape: Tape, block: Block, layers: list[Layer], generator: torch.Generator) -> dict[Layer, Tensor]:
    """[sums, columns] by layer. Rounding errors are in proportion to the weights, so each row counts by its size."""
    found: dict[Layer, Tensor] = {}

    def add(layer: Layer, inputs: Tensor, gradient: Tensor) -> None:
        count = _SUMS_FOR_AN_EXPERT if layer.expert else _SUMS
        # Each window has its own signs, so that what windows add to each other by chance cancels.
        by_window = gradient.flatten(1, -2) if gradient.dim() > 2 else gradient[None]
        signs = random_signs((len(by_window), layer.rows, count), generator, gradient)
        row_norms = layer.oriented(block.tensors[layer.weight_key]).norm(dim=1, keepdim=True)
        mixed = by_window @ (signs * row_norms / (count * layer.columns) ** 0.5)
        found[layer] = mixed.flatten(0, 1).T @ inputs.reshape(-1, layer.columns) + found.get(layer, 0)

    def watch(layer: Layer, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(add, layer, first_argument(args, kwargs).detach().clone()))

    modules = block.submodules()
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(modules[layer.name].register_forward_hook(partial(watch, layer), with_kwargs=True))
        tape.back_through(block.run)
    return found


@torch.no_grad()
def _compensated(
    skeleton: Skeleton, weights: Weights, wanted: set[str], calibration: Tensor, store: ActivationStore
) -> dict[str, Tensor]:
    stream = Stream.start(skeleton, weights, micro_batches(calibration, TOKENS_AT_ONCE), ActivationStore())
    prices = {}
    for _ in tracked("Measuring the layers", skeleton.blocks):
        block = stream.prepared(stream.load_next())
        hessians = dict[str, Tensor]()
        graph = trace_graph(block, skeleton.layers, stream.call(0))
        graph = replace(graph, input_groups=[*graph.input_groups, *chain.from_iterable(graph.experts.values())])
        with gather_hessians(block, graph, wanted, hessians):
            stream.advance(block)
        del block
        for input_group in (input_group for input_group in graph.input_groups if input_group[0].name in hessians):
            factor = factorize(hessians[input_group[0].name], _DAMPING, overwrite=True)
            for name in wanted.intersection(layer.name for layer in input_group):
                prices[name] = _under_gptq(store.get(f"sums-{name}", stream.device), factor)
            del factor  # or the next block's Hessians would be gathered beside it
    return prices


def _under_gptq(sums: Tensor, factor: Factor) -> Tensor:
    in_order = solve_lower(factor.lower[0], factor.ordered(sums[None])[0].T).square().sum(1)
    return in_order[factor.inverse_order[0]].cpu()
