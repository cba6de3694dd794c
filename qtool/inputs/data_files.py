"""Reads the records of a data file lazily. A large seekable file is sampled in evenly spaced spans."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, AnyStr, TypeGuard

from qtool.common.errors import InputError, first_line
from qtool.inputs.shapes import is_known_header
from qtool.inputs.tables import LONGEST_ROW, table_records
from qtool.numeric.sampling import evenly

WHOLE_BYTES = 16 << 20
"""The size up to which a data file is read whole instead of sampled."""
SPANS = 64
PLAIN_SUFFIXES = (".txt", ".md", ".markdown")
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(import_module("pyarrow").input_stream(str(path), compression="zstd")),
}

Records = Iterator[tuple[str, Any]]
"""An iterator over (location for error messages, raw row) pairs."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    columns: Sequence[str]
    wanted: int
    """The approximate number of bytes to sample from a large file."""

    def records(self) -> Records:
        try:
            yield from _READERS[kind_of(self.path)](self)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8. Save it as UTF-8.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"Cannot read {self.path}: {cause}. Check the path and the file.") from error

    @property
    def is_large(self) -> bool:
        return self.path.stat().st_size > max(WHOLE_BYTES, 2 * self.wanted)

    @property
    def is_read_in_spans(self) -> bool:
        is_seekable = self.path.suffix.lower() in (*PLAIN_SUFFIXES, ".jsonl", ".ndjson", ".parquet")
        return is_seekable and self.is_large

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        if self.path.is_char_device():
            raise InputError(f"{self.path} is a device. Give a file.")
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        with io.TextIOWrapper(decompress(self.path) if decompress else self.path.open("rb"), "utf-8-sig") as text:
            yield text

    def lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(LONGEST_ROW):
            yield self.checked(self.whole_line(line))

    def whole_line(self, line: AnyStr) -> AnyStr:
        if len(line) == LONGEST_ROW:  # `readline` has cut it
            raise InputError(f"{self.path} has a line over the limit of {LONGEST_ROW >> 20} MiB. Split it.")
        return line

    def checked(self, text: str) -> str:
        if "\0" in text:
            raise InputError(f"{self.path} holds NUL bytes, as UTF-16 or binary files do. Save it as UTF-8.")
        return text

    def span_starts(self) -> list[int]:
        return [index * self.path.stat().st_size // SPANS for index in range(SPANS)]


def kind_of(path: Path) -> str:
    """Returns a file's extension, ignoring any compression: ".jsonl" for data.jsonl.gz."""
    is_compressed = path.suffix.lower() in _DECOMPRESSORS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def _plain(file: DataFile) -> Records:
    if not file.is_read_in_spans:
        with file.text() as text:
            yield str(file.path), file.checked(text.read(max(WHOLE_BYTES, 2 * file.wanted) + 1))
        return
    spans = []
    with file.path.open("rb") as stream:
        for start in file.span_starts():
            stream.seek(start)
            # A character at either end may have been cut in two.
            span = re.sub(rb"\A[\x80-\xbf]*|[\xc0-\xff][\x80-\xbf]*\Z", b"", stream.read(file.wanted // SPANS))
            spans.append(file.checked(span.decode("utf-8-sig").replace("\r\n", "\n")))
    yield str(file.path), "\n".join(spans)


def _json_lines(file: DataFile) -> Records:
    advice = "Give one object on each line."
    if not file.is_read_in_spans:
        with file.text() as text:
            for number, line in enumerate(file.lines(text), 1):
                if line.strip():
                    yield f"{file.path}, line {number}", _json(line, f"{file.path}, line {number}", advice)
        return
    with file.path.open("rb") as stream:
        for start in file.span_starts():
            if start > stream.tell():
                stream.seek(start - 1)
                file.whole_line(stream.readline(LONGEST_ROW))
            end = stream.tell() + 2 * file.wanted // SPANS  # much of JSON is not text
            while stream.tell() < end and (row := file.whole_line(stream.readline(LONGEST_ROW))):
                place = f"{file.path}, the line at byte {stream.tell() - len(row):,}"
                if row.strip():
                    yield place, _json(file.checked(row.decode("utf-8-sig")), place, advice)


def _json_list(file: DataFile) -> Records:
    with file.text() as text:
        start = file.checked(text.read(WHOLE_BYTES))
        is_whole = not text.read(1)
    first, _, rest = start.lstrip().partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.strip():  # as `datasets` saves a .json
        yield from _json_lines(file)
        return
    content = _json(start, str(file.path), "Fix it.") if is_whole and start.strip() else []
    items = _rows_of(content)
    for number, record in enumerate(items if is_whole else _items_of_truncated_list(file, start), 1):
        yield f"{file.path}, item {number}", record


def _rows_of(content: Any) -> list[Any]:
    """Returns the rows of a parsed JSON file, in any of the layouts that pandas and `datasets` write."""
    if not isinstance(content, dict) or not content:
        return content if isinstance(content, list) else [content]
    names = content.get("columns")
    cells = content.get("data")
    values = list(content.values())
    if isinstance(names, list) and _all_are(cells, list):
        return [dict(zip(map(str, names), row, strict=False)) for row in cells]
    is_a_row = is_known_header(content, ())
    if not is_a_row and len(tables := [each for each in values if _all_are(each, dict)]) == 1:
        return tables[0]  # under "data", "rows" or the like
    if _all_are(values, dict):
        is_by_row = not is_a_row and (all(map(str.isdecimal, content)) or is_known_header(values[0], ()))
        indexes = dict.fromkeys(index for column in values for index in column)
        return values if is_by_row else [{name: content[name].get(index) for name in content} for index in indexes]
    is_one_chat = any(_all_are(each, dict) for each in values)
    if _all_are(values, list) and len(set(map(len, values))) == 1 and not is_one_chat:
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    return [content]


def _all_are(items: Any, kind: type) -> TypeGuard[list[Any]]:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _items_of_truncated_list(file: DataFile, start: str) -> list[Any]:
    from pydantic_core import from_json

    try:
        items = from_json(start, allow_partial=True)
    except ValueError as error:
        raise InputError(f"{file.path} is not JSON ({first_line(error)}). Fix it.") from error
    if not isinstance(items, list):
        raise InputError(f"{file.path} is one object of over {WHOLE_BYTES >> 20} MiB. Give a list of rows, or JSONL.")
    if len(items) < 2:
        raise InputError(f"{file.path} starts with a row over the limit of {WHOLE_BYTES >> 20} MiB. Split it.")
    return items[:-1]


def _json(text: str, place: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON ({first_line(error)}). {advice}") from error


def _table(file: DataFile) -> Records:
    with file.text() as text:
        yield from table_records(file.lines(text), file.path, file.columns)


def _parquet(file: DataFile) -> Records:
    from pyarrow import ArrowException  # slow to load, and most data needs none
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            groups = range(table.num_row_groups)
            chosen = evenly(groups, SPANS) if file.is_read_in_spans else groups
            for group in chosen:
                before = sum(table.metadata.row_group(earlier).num_rows for earlier in range(group))
                taken = 0
                for batch in table.iter_batches(64, [group]):
                    yield from ((f"{file.path}, row {before + n}", row) for n, row in enumerate(batch.to_pylist(), 1))
                    before += len(batch)
                    taken += batch.nbytes
                    if file.is_read_in_spans and taken > file.wanted / len(chosen):
                        break
    except ArrowException as error:
        raise InputError(f"Cannot read {file.path} as Parquet ({first_line(error)}). Check the file.") from error


_READERS: dict[str, Callable[[DataFile], Records]] = {
    **dict.fromkeys(PLAIN_SUFFIXES, _plain),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_list,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
SUFFIXES = tuple(_READERS)
