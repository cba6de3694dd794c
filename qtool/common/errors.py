"""The errors that qtool raises on purpose. Each kind carries the exit code of the command line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from qtool.common.redaction import redacted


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


@contextmanager
def machine_faults() -> Iterator[None]:
    """Report a full disk or exhausted memory as the machine's fault."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"{first_line(error)}. Check the disk and its permissions; the same command then resumes."
        ) from error
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError, so the text is all there is to go by.
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise MachineError("Out of memory. Lower --samples or --seq-len, or use another --device.") from error
