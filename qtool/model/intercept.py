"""Intercepts a forward pass, to replace what modules compute or to stop at one of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from qtool.model.block import Block, Call


class _Reached(BaseException):
    """Stops a forward pass and carries its arguments. It is no `Exception`, which model code might catch."""


class NotReached(RuntimeError):
    """Raised when a forward pass never calls the module at which it was to stop."""


def run_until(block: Block, inputs: Call, module: nn.Module) -> Call:
    """Runs a block up to the first call of `module`, and returns the arguments of that call."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(Call(args, kwargs))

    try:
        with replaced_forwards({module: stop}):
            block.run(inputs)
    except _Reached as reached:
        return reached.args[0]
    raise NotReached(f"its forward pass never reaches {type(module).__name__}")


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def replaying(values: Iterable[Any]) -> Callable[..., Any]:
    left = iter(values)
    return lambda *args, **kwargs: next(left)


@contextmanager
def replaced_forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in replacements.items():
            attributes = vars(module)
            if "forward" in attributes:
                undo.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = forward
        yield
