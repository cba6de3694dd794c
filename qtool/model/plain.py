"""Any `nn.Module`, as a model of one block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qtool.common.errors import InputError, QtoolError, first_line, machine_faults
from qtool.model.block import Block, Call
from qtool.model.layers import qualified


@dataclass(frozen=True)
class Samples:
    """Inputs to the one block. They are not used up, since no block comes after it."""

    calls: list[Call]
    dtypes: dict[str, torch.dtype]
    """Of the module's tensors, which a transform may have widened."""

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
    """A module that is used twice has one name. A tensor that two modules share has two."""
    tensors = {
        qualified(name, key): tensor.detach()
        for name, part in module.named_modules()
        for key, tensor in chain(part.named_parameters(recurse=False), part.named_buffers(recurse=False))
    }
    return Block("", module, tensors)


def as_call(inputs: Any, module: nn.Module) -> Call:
    """From a tensor, a tuple of arguments or a dict of them, on the module's device."""
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    if isinstance(inputs, Mapping):
        arguments: Any = (), dict(inputs)
    else:
        arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    return Call(*tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments))


@contextmanager
def running(module: nn.Module, what: str) -> Iterator[None]:
    """In eval mode and without gradients, leaving the module as it was. `what` names the inputs."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with machine_faults(), torch.no_grad():
            yield
    except QtoolError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"The module does not run on {what}: {first_line(error)}.") from error
    finally:
        for part, mode in modes.items():
            part.training = mode


def check_module(module: object, name: str) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"`{name}` must be a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in module.parameters()):
        raise InputError(f"`{name}` has lazy layers with no weights yet. Run it once first.")
