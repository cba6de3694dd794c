"""Parses CSV and TSV files, whether exported by a program or typed by hand."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from qtool.common.errors import InputError, abridged
from qtool.inputs.shapes import column_name, is_known_header

LONGEST_ROW = 32 << 20
_TITLE_LINES = 10
_SNIFFED_CHARACTERS = 16 << 20
_CODE_FENCE = "```"
"""A Markdown code fence, ignored because it often ends a table that was pasted from a chat or a web page."""
_NO_DELIMITER = "\x1f"
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')


def table_records(lines: Iterator[str], path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields (location, row) pairs from a CSV or TSV file. `columns` are those that the user asked for."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    top = list(islice(lines, _TITLE_LINES))
    if (start := _header_line(top, columns)) is None:
        return
    delimiter = _delimiter(top[start])
    names = _cells(top[start], delimiter)
    filled = [column_name(name) for name in names if name.strip()]
    if len(set(filled)) < len(filled):
        raise InputError(f"{path} has a column twice: {abridged(names, 20)}. Give each a name of its own.")
    body: Iterator[str] = chain(top[start + 1 :], lines)
    is_tsv = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in map(str.lower, path.suffixes))
    sniffed = _first_lines(body) if is_tsv else []
    if is_tsv and not _cells_span_lines(sniffed, len(names), delimiter):
        rows = _line_by_line(chain(sniffed, body), delimiter, quotes_all=top[start].startswith('"'))
    else:
        rows = _with_quoting(chain(sniffed, body), delimiter, path, start + 1)
    for count, cells in rows:
        place = f"{path}, line {start + 1 + count}"
        if "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{place} has {len(cells)} cells, and the header ({abridged(names)}) has {len(names)}. "
                "Put quotes around a text that holds the delimiter."
            )
        if "".join(cells).strip() not in ("", _CODE_FENCE) and cells != names:
            yield place, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _header_line(top: list[str], columns: Sequence[str]) -> int | None:
    """Finds the header: the first non-empty line, or a later one with a known column below a title or `sep=`."""
    filled = [index for index, line in enumerate(top) if line.strip(" ,;\t\n")]
    for index in filled:
        delimiter = _delimiter(top[index])
        follows_a_gap = index - 1 not in filled
        above = (_cells(top[earlier], delimiter) for earlier in filled if earlier < index)
        follows_titles = not any("".join(cells[1:]).strip() for cells in above)
        if (follows_titles or follows_a_gap) and is_known_header(_cells(top[index], delimiter), columns):
            return index
    return filled[0] if filled else None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _delimiter(header: str) -> str:
    try:
        return csv.Sniffer().sniff(header.strip("\n"), ",;\t").delimiter
    except csv.Error:  # one column, whose texts may hold any sign
        return _NO_DELIMITER


def _first_lines(lines: Iterator[str]) -> list[str]:
    taken = []
    size = 0
    while size < _SNIFFED_CHARACTERS and (line := next(lines, None)) is not None:
        taken.append(line)
        size += len(line)
    return taken


def _cells_span_lines(lines: list[str], width: int, delimiter: str) -> bool:
    """True if a TSV file quotes multi-line cells, as Excel and pandas do. In most TSV, quotes are literal."""
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        is_cut_short = sum(map(len, lines)) >= _SNIFFED_CHARACTERS and "end of data" in str(error)
        if not is_cut_short:
            return False
    rows = [row for row in rows if "".join(row).strip() not in ("", _CODE_FENCE)]
    if width == 1:  # only a doubled quotation mark or an empty line shows that a program wrote a long cell
        return any("\n" in row[0] and ('"' in row[0] or "\n\n" in row[0]) for row in rows)
    has_odd_lines = any(line.count(delimiter) != width - 1 for line in lines if line.strip() not in ("", _CODE_FENCE))
    return has_odd_lines and all(len(row) == width for row in rows)


def _line_by_line(lines: Iterable[str], delimiter: str, *, quotes_all: bool) -> Iterator[tuple[int, list[str]]]:
    def unquoted(cell: str) -> str:
        quoted = _QUOTED_CELL.fullmatch(cell)
        return quoted[1].replace('""', '"') if quoted and (quotes_all or '""' in quoted[1]) else cell

    for count, line in enumerate(lines, 1):
        yield count, [unquoted(cell.lstrip(" ")) for cell in line.rstrip("\n").split(delimiter)]


def _with_quoting(lines: Iterable[str], delimiter: str, path: Path, above: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num} is not CSV ({error}). Check its quotes.") from error
