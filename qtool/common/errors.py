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
    """A flag, recipe, source or text cannot be used."""

    exit_code = 2


class MachineError(QtoolError):
    """The disk, memory, device or network failed or is missing."""

    exit_code = 3


class QtoolWarning(UserWarning):
    """The call went through, but not quite as its caller might think."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def abridged(names: Iterable[str], shown: int = 3) -> str:
    listed = list(names)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def first_line(error: BaseException) -> str:
    """What another library's error says, without the pages of advice that tend to follow."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def is_out_of_memory(error: BaseException | None) -> bool:
    """On any device. It looks at the causes too."""
    while error is not None:
        # The allocators of the CPU and of MPS raise a plain RuntimeError, so the text is all there is to go by.
        says_so = isinstance(error, RuntimeError | OSError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
        if says_so or isinstance(error, MemoryError):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that takes another library's error as a finding about its input."""
    if is_out_of_memory(error):
        raise MachineError("Out of memory. Lower --samples or --seq-len, or use another --device.") from error


@contextmanager
def machine_faults() -> Iterator[None]:
    """Report a full disk or exhausted memory as the machine's fault."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        if isinstance(error, OSError):
            advice = "Check the disk and its permissions; the same command then resumes."
            raise MachineError(f"{first_line(error)}. {advice}") from error
        raise
