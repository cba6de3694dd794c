"""Shows progress on standard error: a bar with the time left on a terminal, or an occasional line in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from qtool.cli.text import plain
from qtool.common.progress import Listener, reporting_to

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(*, quiet: bool, verbose: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=quiet)
    logger = logging.getLogger("qtool")
    handler = _ConsoleHandler(console)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with _bar(console) if console.is_terminal and not quiet else reporting_to(_line_writer(console)):
            yield
    finally:
        logger.removeHandler(handler)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(plain(record.getMessage()), soft_wrap=True)


@contextmanager
def _bar(console: Console) -> Iterator[None]:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None)

        def update(stage: str, done: int, total: int) -> None:
            if done == 0 or stage != bar.tasks[0].description:
                bar.reset(task, description=stage, total=total, completed=done)
            bar.update(task, completed=done)

        with reporting_to(update):
            yield


def _line_writer(console: Console) -> Listener:
    began = time.monotonic()
    shown = began
    current = ""
    first = 0

    def write(stage: str, done: int, total: int) -> None:
        nonlocal began, shown, current, first
        now = time.monotonic()
        if stage != current or done <= first:
            began = now
            current = stage
            first = done
        elif now - shown >= _SECONDS_BETWEEN_LINES and now - began >= 1:
            shown = now
            console.print(f"{stage}: {done}/{total}, {(now - began) * (total - done) / (done - first):.0f} s left")

    return write
