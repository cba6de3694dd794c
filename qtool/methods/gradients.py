"""Some models cannot be differentiated. That costs them YAQA and tuning, and the report says so."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from qtool.common.devices import repeatable_gradients
from qtool.common.errors import first_line
from qtool.methods.log import Log, Shortfall

# autograd raises a plain RuntimeError for each of these, so the text is all there is to go by.
_NO_GRADIENT = (
    "does not require grad",
    "derivative for",
    "modified by an inplace operation",
    "is being modified inplace",
    "is being used in an in-place operation",
    "don't support automatic differentiation",
    "no autograd formula",
    "on Tensor that requires grad",
)


class NoGradient(RuntimeError):
    pass


@contextmanager
def needing_gradients(log: Log, layers: Collection[str], loss: Shortfall) -> Iterator[None]:
    """Leaves the body where autograd refuses the model. Any other error is a fault, and stops the run."""
    try:
        with repeatable_gradients():
            yield
    except RuntimeError as error:
        if not (isinstance(error, NoGradient) or any(sign in str(error) for sign in _NO_GRADIENT)):
            raise
        log.fall_short(layers, loss, first_line(error))
