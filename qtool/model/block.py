"""Runs a module as a pure function of its weights and inputs: neither the module nor the weights change."""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

from qtool.model.layers import is_within, qualified
from qtool.model.serving import Serving, served
from qtool.numeric.products import FastProducts


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def copy(self) -> "Call":
        return Call(*tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs)))

    def to(self, dtype: torch.dtype) -> "Call":
        cast = partial(tree_map_only, Tensor, lambda tensor: cast_floats(tensor, dtype))
        shared = {name: type(self.kwargs[name])(cast(entries)) for name, entries in self.shared.items()}
        return Call(cast(self.args), cast(self.kwargs) | shared)

    @property
    def shared(self) -> dict[str, dict[Any, Any]]:
        """Returns, by argument name, the state that blocks leave for later ones, such as Gemma 4's shared KV.

        All copies of the call share these arguments, and running a block adds to them.
        """
        return {name: dict(value) for name, value in self.kwargs.items() if isinstance(value, UserDict)}


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    tensors: dict[str, Tensor]
    """The block's parameters and buffers, by their names in the whole model."""
    serving: Serving = field(default_factory=dict)

    def run(self, call: Call) -> Any:
        """Runs the block on a copy of the arguments, so they can be reused. Gradients flow to its tensors."""
        return self.run_once(call.copy())

    def run_once(self, call: Call) -> Any:
        """Runs the block on the arguments themselves, which it may change in place."""
        start = len(self.name) + 1 if self.name else 0
        local = {key[start:]: tensor for key, tensor in self.tensors.items()}
        with FastProducts(), served(self.module, self.name, self.serving):
            return functional_call(self.module, local, call.args, call.kwargs, tie_weights=False)

    def to(self, dtype: torch.dtype) -> "Block":
        return self.with_tensors({key: cast_floats(tensor, dtype) for key, tensor in self.tensors.items()})

    def with_tensors(self, changed: Mapping[str, Tensor]) -> "Block":
        return replace(self, tensors={**self.tensors, **changed})

    def with_serving(self, serving: Serving) -> "Block":
        return replace(self, serving={name: each for name, each in serving.items() if is_within(name, self.name)})

    def part(self, name: str) -> "Block":
        """Returns a submodule as a block of its own, without activation or KV cache quantization."""
        own = {key: tensor for key, tensor in self.tensors.items() if is_within(key, name)}
        return Block(name, self.module.get_submodule(name.removeprefix(self.name).removeprefix(".")), own)

    def submodules(self) -> dict[str, nn.Module]:
        return {qualified(self.name, name): module for name, module in self.module.named_modules()}


def cast_floats(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def float_leaves(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def flat_output(output: Any) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in float_leaves(output)] or [torch.zeros(0)])
