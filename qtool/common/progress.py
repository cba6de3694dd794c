"""Lets long jobs report their progress to a listener, since only the command line may print."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Listener = Callable[[str, int, int], None]
Item = TypeVar("Item")

_listener: ContextVar[Listener] = ContextVar("progress", default=lambda stage, done, total: None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Calls `listener(stage, done, total)` for every step of the work done inside the `with` block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(stage: str, done: int, total: int) -> None:
    if stage:  # a pass without a title is part of a longer step
        _listener.get()(stage, done, total)


def tracked(stage: str, items: Sequence[Item], start: int = 0) -> Iterator[Item]:
    for done in range(start, len(items)):
        report_progress(stage, done, len(items))
        yield items[done]
    report_progress(stage, len(items), len(items))


def announce(message: str) -> None:
    """Logs a message that the user should see at once, and not only in the final report."""
    logging.getLogger("qtool").info("%s", message)
