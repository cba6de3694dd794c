"""Gathers H = XᵀX for the inputs of a block's linear layers."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.errors import InputError
from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.token_weights import capping_weights
from qtool.model.block import Block
from qtool.model.trace import BlockGraph, first_argument
from qtool.numeric.products import BlockGram, Gram


class CappedBlocks(BlockGram):
    """The Hessian's diagonal blocks, with no token far larger than the rest."""

    def add(self, batch: Tensor) -> None:
        if len(rows := batch.reshape(-1, batch.shape[-1])):
            super().add(rows * capping_weights(rows))


@contextmanager
def gather_hessians(
    block: Block,
    graph: BlockGraph,
    wanted: Collection[str],
    found: dict[str, Tensor],
    process_group: ProcessGroup = SINGLE_PROCESS,
    kind: type[Gram | CappedBlocks] = Gram,
) -> Iterator[dict[str, int]]:
    """Adds to `found` the Hessian of each wanted layer that runs inside. Layers with one input share one tensor.

    What it yields is then filled with the number of each layer's tokens.
    """

    def add(gram: Gram | CappedBlocks, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        gram.add(first_argument(args, kwargs))

    modules = block.submodules()
    grams = {}
    tokens = dict[str, int]()
    with ExitStack() as hooks:
        for input_group in graph.input_groups:
            if any(layer.name in wanted for layer in input_group):
                first = input_group[0]
                gram = kind(first.columns, block.tensors[first.weight_key].device)
                grams[input_group] = gram
                hooks.enter_context(modules[first.name].register_forward_pre_hook(partial(add, gram), with_kwargs=True))
        yield tokens
    while grams:
        input_group, gram = grams.popitem()
        if rows := process_group.total(gram.rows):
            hessian = gram.total().div_(rows)
            process_group.all_reduce([hessian])
            found |= {layer.name: hessian for layer in input_group}
            tokens |= {layer.name: rows for layer in input_group}
    check_finite({name: found[name] for name in modules if name in tokens})


def check_finite(hessians: Mapping[str, Tensor]) -> None:
    """By layer."""
    flags = [hessian.diagonal(0, -2, -1).isfinite().all() for hessian in hessians.values()]
    is_finite = torch.stack(flags).tolist() if flags else []
    if not all(is_finite):
        raise InputError(
            f"The model feeds NaN or infinity to {list(hessians)[is_finite.index(False)]} on the calibration data. "
            "Check the model and the data, or use a data-free method."
        )
