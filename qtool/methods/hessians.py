"""Gathers H = XᵀX for the inputs of a block's linear layers."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from qtool.errors import InputError
from qtool.model.block import Block
from qtool.model.trace import Wiring, first_argument
from qtool.numeric.products import Gram


def gather_hessians(
    block: Block, wiring: Wiring, wanted: Collection[str], run: Callable[[Block], None]
) -> dict[str, Tensor]:
    """The Hessian of each wanted layer that `run` reaches. Layers with one input share one tensor."""

    def add(gram: Gram, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        gram.add(first_argument(args, kwargs))

    modules, grams = block.submodules(), {}
    with ExitStack() as hooks:
        for readers in wiring.readers:
            if any(layer.name in wanted for layer in readers):
                first = readers[0]
                gram = grams[readers] = Gram(first.columns, block.tensors[first.weight_key].device)
                hooks.enter_context(modules[first.name].register_forward_pre_hook(partial(add, gram), with_kwargs=True))
        run(block)
    hessians: dict[str, Tensor] = {}
    while grams:
        readers, gram = grams.popitem()
        if gram.rows:
            hessian = gram.mean()
            if not hessian.diagonal().isfinite().all():
                raise InputError(
                    f"The float model feeds NaN or infinity to {readers[0].name} on the calibration data. "
                    "Check the model and the data, or use a data-free method."
                )
            hessians |= {layer.name: hessian for layer in readers}
    return hessians
