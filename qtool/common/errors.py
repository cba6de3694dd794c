"""The errors that qtool raises on purpose. Each kind carries the exit code of the command line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from qtool.common.redaction import redacted

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc")


class QtoolError(Exception):
    """The base of every error that qtool raises on purpose. Its message names the cause and the way out."""

    exit_code = 1

    def __str__(self) -> str:
        return redacted(super().__str__())


class InputError(QtoolError):
    """Raised when the user's flag, recipe, source model or data cannot be used."""

    exit_code = 2


class DamagedWeights(InputError):
    """Raised when a tensor that a run has come to read holds NaN or infinity."""


class MachineError(QtoolError):
    """Raised when the disk, memory, device or network fails or is missing."""

    exit_code = 3


class QtoolWarning(UserWarning):
    """Warns that a call succeeded, but its result may not be what the caller expects."""


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def abridged(names: Iterable[str], shown: int = 3) -> str:
    listed = list(names)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, without the pages of advice that tend to follow."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def is_out_of_memory(error: BaseException | None) -> bool:
    """True if an exception, or any of its causes, is an OOM error on any device."""
    while error is not None:
        # The allocators of the CPU and of MPS raise a plain RuntimeError, so the text is all there is to go by.
        says_so = isinstance(error, RuntimeError | OSError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
        if says_so or isinstance(error, MemoryError):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raises a `MachineError` if `error` is an OOM, so that the caller does not blame it on the input."""
    if is_out_of_memory(error):
        raise MachineError("Out of memory. Lower --samples or --seq-len, or use another --device.") from error


@contextmanager
def machine_faults() -> Iterator[None]:
    """Turns an OOM or an `OSError`, such as a full disk, into a `MachineError`."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        if isinstance(error, OSError):
            advice = "Check the disk and its permissions; the same command then resumes."
            raise MachineError(f"{first_line(error)}. {advice}") from error
        raise
