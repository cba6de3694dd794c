"""Prints tables, errors and generated replies as plain text, which is never parsed as rich markup."""

from collections.abc import Iterable
from itertools import zip_longest

from rich.console import Console
from rich.live import Live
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


def show_reply(pieces: Iterable[str]) -> None:
    console = Console()
    for piece in pieces:
        console.print(plain(piece), end="", soft_wrap=True)
    console.print()


def show_replies(replies: dict[str, Iterable[str]]) -> None:
    """Prints several models' replies side by side. On a terminal they are streamed together."""
    texts = dict.fromkeys(replies, "")

    def side_by_side() -> Table:
        columns = (Column(plain(title), ratio=1, overflow="fold") for title in texts)
        both = Table(*columns, box=None, expand=True, pad_edge=False, padding=(0, 2))
        both.add_row(*map(plain, texts.values()))
        return both

    with Live(console=Console(), get_renderable=side_by_side, redirect_stderr=False):
        for pieces in zip_longest(*replies.values(), fillvalue=""):
            for title, piece in zip(replies, pieces, strict=True):
                texts[title] += piece
    if not Console().is_terminal:
        Console().print()


def show_error(message: str) -> None:
    Console(stderr=True).print(plain("Error: ", "bold red") + plain(message), soft_wrap=True)
