"""Everything that the terminal shows. Names and messages go in as plain text, never as markup."""

import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from qtool.errors import abridged
from qtool.progress import Listener, reporting_to
from qtool.redaction import redacted

if TYPE_CHECKING:
    from qtool.batch.results import BatchResult
    from qtool.report import Evaluation, Ranking, Report, Verdict

Key = TypeVar("Key")

_SECONDS_BETWEEN_LINES = 10
_STATUS_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


@contextmanager
def progress() -> Iterator[None]:
    """A bar with the time left on a terminal; a line now and then in a log."""
    console = Console(stderr=True)
    logger, handler = logging.getLogger("qtool"), _News(console)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with _bar(console) if console.is_terminal else reporting_to(_line_writer(console)):
            yield
    finally:
        logger.removeHandler(handler)


class _News(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(_plain(record.getMessage()), soft_wrap=True)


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
    began = shown = time.monotonic()
    current, first = "", 0

    def write(stage: str, done: int, total: int) -> None:
        nonlocal began, shown, current, first
        now = time.monotonic()
        if stage != current or done <= first:
            began, current, first = now, stage, done
        elif now - shown >= _SECONDS_BETWEEN_LINES:
            shown = now
            console.print(f"{stage}: {done}/{total}, {(now - began) * (total - done) / (done - first):.0f} s left")

    return write


def show_error(message: str) -> None:
    Console(stderr=True).print(_plain("Error: ", "bold red") + _plain(message), soft_wrap=True)


def show_recipes(descriptions: dict[str, str]) -> None:
    Console().print(_grid(descriptions.items()))


def show_report(report: "Report") -> None:
    console = Console()
    if report.run is None:
        console.print(_plain(f"Plan for {report.source}", "bold"), _tensor_table(report), "", sep="\n")
    elif report.ok:
        console.print(_plain(f"Wrote {report.output} in {report.run.seconds:.0f} s", "bold green"))
    else:
        console.print(_plain(f"{report.output} was kept, but fails the quality gate. {report.failure}", "bold red"))
    console.print(_grid(_summary_rows(report)))
    if report.run and report.ok:
        console.print("\nLoad it with:")
        console.print(_plain(report.loading_code), soft_wrap=True)


def show_verdict(verdict: "Verdict") -> None:
    console, table = Console(), Table.grid(padding=(0, 2))
    for check in verdict.checks:
        table.add_row(_plain(check.status, _STATUS_STYLES[check.status]), _plain(check.name), _plain(check.detail))
    if verdict.evaluation and (worst := _worst_layers(verdict.evaluation)):
        table.add_row("", "worst layers", _plain(worst))
    console.print(table)
    skipped = [check.name for check in verdict.checks if check.status == "skipped"]
    if not verdict.ok:
        console.print(_plain(f"{verdict.folder} fails verification.", "bold red"))
    elif skipped:
        console.print(
            _plain(f"{verdict.folder} passes, but these checks were not made: {', '.join(skipped)}.", "yellow")
        )
    else:
        console.print(_plain(f"{verdict.folder} passes every check.", "bold green"))


def show_ranking(ranking: "Ranking") -> None:
    rows = (
        (
            s.folder,
            s.method or s.format or "",
            _size(s.output_bytes),
            f"{s.kl:.4g}",
            f"{s.top1:.1%}",
            "yes" * s.best_for_size,
        )
        for s in ranking.folders
        if not s.error
    )
    console = Console()
    console.print(_table(("folder", "method", "size", "KL", "top-1", "best for its size"), rows))
    if ranking.measured_on:
        console.print(_plain(f"Against {ranking.against}, on {ranking.measured_on}."))
    for standing in (each for each in ranking.folders if each.error):
        console.print(_plain(f"{standing.folder} was not scored. ", "bold red") + _plain(str(standing.error)))


def show_batch(result: "BatchResult") -> None:
    rows = (
        (
            j.status,
            j.output,
            j.method,
            _size(j.output_bytes) if j.output_bytes else "",
            "" if j.kl is None else f"{j.kl:.4g}",
        )
        for j in result.jobs
    )
    console, failed = Console(), [job for job in result.jobs if not job.ok]
    console.print(_table(("status", "output", "method", "size", "KL"), rows))
    for job in failed:
        console.print(_plain(f"{job.output}: ", "bold red") + _plain(str(job.error)))
    count = len(result.jobs)
    console.print(
        _plain(f"{count - len(failed)} of {count} jobs are finished.", "bold red" if failed else "bold green")
    )


def show_reply(pieces: Iterable[str]) -> None:
    console = Console()
    for piece in pieces:
        console.print(_plain(piece), end="", soft_wrap=True)
    console.print()


def show_replies(replies: dict[str, Iterable[str]]) -> None:
    """Side by side. On a terminal they grow together."""
    texts = dict.fromkeys(replies, "")

    def table() -> Table:
        columns = (Column(_plain(title), ratio=1, overflow="fold") for title in texts)
        both = Table(*columns, box=None, expand=True, pad_edge=False, padding=(0, 2))
        both.add_row(*map(_plain, texts.values()))
        return both

    with Live(console=Console(), get_renderable=table, redirect_stderr=False):
        for pieces in zip_longest(*replies.values(), fillvalue=""):
            for title, piece in zip(replies, pieces, strict=True):
                texts[title] += piece
    if not Console().is_terminal:
        Console().print()


def _summary_rows(report: "Report") -> Iterator[tuple[str, str]]:
    schemes = _names_by((entry.scheme, entry.name) for entry in report.tensors if entry.scheme)
    yield "Method", f"{report.method}, {report.recipe['rounding']} rounding, {report.format} layout"
    yield "Quantized", "\n".join(f"{_counted(names)}: {scheme}" for scheme, names in sorted(schemes.items()))
    sizes = f"{_size(report.source_bytes)} to {_size(report.output_bytes)}"
    yield "Size", f"{sizes}, {report.bits_per_weight:.2f} bits a quantized weight"
    if report.run is None:
        yield "Memory", f"about {_size(report.expected_peak_memory_bytes)} at the peak"
    else:
        yield "Quality", _quality(report.evaluation) if report.evaluation else _weight_quality(report)
        if report.evaluation_text and report.evaluation_text.description:
            yield "Measured on", report.evaluation_text.description
        reasons = _names_by((entry.reason, entry.name) for entry in report.tensors if entry.reason)
        lines = (f"{_counted(names)}: {why}" for why, names in reasons.items())
        yield "Left float", "\n".join(lines) or "nothing"
    if report.left_out:
        yield "Not copied", abridged(report.left_out)
    for note in report.notes:
        yield "Note", note


def _weight_quality(report: "Report") -> str:
    worst = max(report.tensors, key=lambda entry: -1 if entry.weight_error is None else entry.weight_error)
    if worst.weight_error is None:
        return "not evaluated"
    return f"no model to run; the largest weight error is {worst.weight_error:.2%}, in {worst.name}"


def _quality(evaluation: "Evaluation") -> str:
    kl, stderr, median, p99, ppl, float_ppl = (
        "n/a" if value is None else f"{value:.4g}"
        for value in (
            *(evaluation.kl, evaluation.kl_stderr, evaluation.kl_median, evaluation.kl_p99),
            *(evaluation.ppl, evaluation.float_ppl),
        )
    )
    lines = [
        f"KL {kl} +/- {stderr} (median {median}, 99th percentile {p99})",
        {
            "next token": f"top-1 agreement {evaluation.top1:.1%}; perplexity {ppl}, float {float_ppl}",
            "embeddings": f"mean cosine {evaluation.cosine or 0:.4f}; same nearest neighbour {evaluation.top1:.1%}",
        }.get(evaluation.measure, f"top-1 agreement {evaluation.top1:.1%}"),
    ]
    if worst := _worst_layers(evaluation, 1):
        lines.append(f"worst layer: {worst}")
    return "\n".join(lines)


def _worst_layers(evaluation: "Evaluation", count: int = 3) -> str:
    worst = sorted(evaluation.layers, key=lambda layer: -(layer.error or 0))[:count]
    return "\n".join(f"{layer.name}, {layer.error or 0:.1%} off" for layer in worst)


def _tensor_table(report: "Report") -> Table:
    """Tensors that differ only in their block number share a row."""
    alike = _names_by(((re.sub(r"\.\d+(?=\.)", ".*", e.name), e.scheme or e.reason), e.name) for e in report.tensors)
    rows = (
        ((names[0] if len(names) == 1 else pattern).removesuffix(".weight"), str(len(names)), str(outcome))
        for (pattern, outcome), names in alike.items()
    )
    return _table(("tensor", "count", "scheme, or why float"), rows)


def _names_by(pairs: Iterable[tuple[Key, str]]) -> dict[Key, list[str]]:
    grouped: dict[Key, list[str]] = {}
    for key, name in pairs:
        grouped.setdefault(key, []).append(name)
    return grouped


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_plain, row))
    return table


def _grid(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(_plain(label, "bold"), _plain(value))
    return table


def _plain(text: str, style: str = "") -> Text:
    """Text with its control characters spelt out, so that a name cannot steer the terminal."""
    return Text.assemble(
        ("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in redacted(text)), style)
    )


def _counted(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} tensors"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
