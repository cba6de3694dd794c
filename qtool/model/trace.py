"""What one short run shows of a block's wiring."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.model.block import Block, Call
from qtool.model.layers import Layer, qualified


@dataclass(frozen=True)
class Wiring:
    order: list[str]
    """The modules that have a weight of their own, as they first ran."""
    readers: list[tuple[Layer, ...]]
    """The linear layers, in sets that read the same input. A layer that did not run is a set of its own."""


@torch.no_grad()
def trace_wiring(block: Block, layers: dict[str, Layer], probe: Call) -> Wiring:
    inputs: dict[str, list[Tensor]] = {}  # kept alive, so that no two get the same id

    def note(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.setdefault(name, []).append(first_argument(args, kwargs))

    modules = block.submodules()
    with ExitStack() as hooks:
        for name, module in modules.items():
            if qualified(name, "weight") in block.tensors:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        block.to(torch.float32).run(probe.to(torch.float32))
    readers: dict[object, list[Layer]] = {}
    for name in dict.fromkeys([*inputs, *modules]):
        if name in layers and layers[name].kind != "embedding":
            readers.setdefault(tuple(map(id, inputs[name])) if name in inputs else name, []).append(layers[name])
    return Wiring(list(inputs), [tuple(members) for members in readers.values()])


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)
