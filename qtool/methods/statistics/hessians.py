"""Gathers H = XᵀX for the inputs of a block's linear layers."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.errors import InputError
from qtool.common.team import ALONE, Team
from qtool.methods.token_weights import capping_weights
from qtool.model.block import Block
from qtool.model.trace import Wiring, first_argument
from qtool.numeric.products import BlockGram, Gram


class CappedBlocks(BlockGram):
    """The Hessian's diagonal blocks, with no token far larger than the rest."""

    def add(self, batch: Tensor) -> None:
        if len(rows := batch.reshape(-1, batch.shape[-1])):
            super().add(rows * capping_weights(rows))


@contextmanager
def gather_hessians(
    block: Block,
    wiring: Wiring,
    wanted: Collection[str],
    found: dict[str, Tensor],
    team: Team = ALONE,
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
        for readers in wiring.readers:
            if any(layer.name in wanted for layer in readers):
                first = readers[0]
                gram = kind(first.columns, block.tensors[first.weight_key].device)
                grams[readers] = gram
                hooks.enter_context(modules[first.name].register_forward_pre_hook(partial(add, gram), with_kwargs=True))
        yield tokens
    while grams:
        readers, gram = grams.popitem()
        if rows := team.total(gram.rows):
            hessian = gram.total().div_(rows)
            team.add_up([hessian])
            found |= {layer.name: hessian for layer in readers}
            tokens |= {layer.name: rows for layer in readers}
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
