"""Helpers that print names and messages as plain text, so that they are never parsed as rich markup."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from qtool.pages.phrases import printable


def plain(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    made = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def grid(rows: Iterable[tuple[str, str]]) -> Table:
    made = Table.grid(padding=(0, 2))
    made.add_column(no_wrap=True)
    made.add_column(overflow="fold")
    for label, value in rows:
        made.add_row(plain(label, "bold"), plain(value))
    return made


def show_error(message: str) -> None:
    Console(stderr=True).print(plain("Error: ", "bold red") + plain(message), soft_wrap=True)
