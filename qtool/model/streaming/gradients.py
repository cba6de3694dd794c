"""Some models' code cannot be differentiated. The steps that need gradients are then left out, with a note."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qtool.common.devices import repeatable_gradients
from qtool.common.errors import first_line, is_out_of_memory


class NoGradient(Exception):
    pass


@contextmanager
def differentiating() -> Iterator[None]:
    """Around a forward and a backward pass that are known to run without gradients, so that autograd is to blame."""
    try:
        with repeatable_gradients(), torch.enable_grad():
            yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        raise NoGradient(first_line(error)) from error
