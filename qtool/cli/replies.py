"""Streams generated text to the terminal."""

from collections.abc import Iterable
from itertools import zip_longest

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table

from qtool.cli.text import plain


def show_reply(pieces: Iterable[str]) -> None:
    console = Console()
    for piece in pieces:
        console.print(plain(piece), end="", soft_wrap=True)
    console.print()


def show_replies(replies: dict[str, Iterable[str]]) -> None:
    """Prints several models' replies side by side. On a terminal they are streamed together."""
    texts = dict.fromkeys(replies, "")

    def table() -> Table:
        columns = (Column(plain(title), ratio=1, overflow="fold") for title in texts)
        both = Table(*columns, box=None, expand=True, pad_edge=False, padding=(0, 2))
        both.add_row(*map(plain, texts.values()))
        return both

    with Live(console=Console(), get_renderable=table, redirect_stderr=False):
        for pieces in zip_longest(*replies.values(), fillvalue=""):
            for title, piece in zip(replies, pieces, strict=True):
                texts[title] += piece
    if not Console().is_terminal:
        Console().print()
