"""Wraps any `nn.Module` as a model with a single block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qtool.common.errors import InputError, first_line, machine_faults
from qtool.model.block import Block, Call
from qtool.model.layers import qualified


@dataclass(frozen=True)
class Samples:
    """Calibration inputs for a model with a single block. They are kept, since no later block needs its outputs."""

    calls: list[Call]
    dtypes: dict[str, torch.dtype]
    """The original dtype of each of the module's tensors, which a transform may have widened."""

    @property
    def batches(self) -> range:
        return range(len(self.calls))

    def call(self, batch: int) -> Call:
        return self.calls[batch]

    def prepared(self, block: Block) -> Block:
        return block.with_tensors({key: tensor.to(self.dtypes[key]) for key, tensor in block.tensors.items()})

    def keep_outputs(self, run: Callable[[int, Call], Any]) -> None:
        for batch, call in enumerate(self.calls):
            run(batch, call)


def as_block(module: nn.Module) -> Block:
    """Wraps a module as a block. A reused submodule gets one name, and a tensor that two modules share gets two."""
    tensors = {
        qualified(name, key): tensor.detach()
        for name, part in module.named_modules()
        for key, tensor in chain(part.named_parameters(recurse=False), part.named_buffers(recurse=False))
    }
    return Block("", module, tensors)


def as_call(inputs: Any, module: nn.Module) -> Call:
    """Builds forward arguments on the module's device from a tensor, a tuple or a dict."""
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    if isinstance(inputs, Mapping):
        arguments: Any = (), dict(inputs)
    else:
        arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    return Call(*tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments))


@contextmanager
def running(module: nn.Module, what: str) -> Iterator[None]:
    """Puts a module in eval mode without gradients for a while. Errors are blamed on the inputs, named by `what`."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with machine_faults(), torch.no_grad():
            yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"The module does not run on {what}: {first_line(error)}. Check the inputs.") from error
    finally:
        for part, mode in modes.items():
            part.training = mode


def check_module(module: object, name: str) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"`{name}` must be a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in module.parameters()):
        raise InputError(f"`{name}` has lazy layers with no weights yet. Run it once first.")
