"""Users' texts as rows: from files, a folder of them, or a data set on the hub."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, MachineError, abridged, first_line, suggestion
from qtool.common.validation import read_text

LIMIT_BYTES = 32 << 20
SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".parquet")
DATA_SET = "hf:"
_DATA_SET_CHARACTERS = 4 << 20
"""A data set may be endless, so only its start is read."""

Records = Iterator[tuple[str, Any]]
"""Each row as its file has it, with its place for messages."""


@dataclass(frozen=True)
class Row:
    place: str
    content: str | list[Any]
    """Text, or the messages of a chat."""


def is_data_set(origin: Path) -> bool:
    return str(origin).startswith(DATA_SET) and not origin.exists()


def is_plain_text(origin: Path) -> bool:
    return origin.suffix.lower() == ".txt" and not origin.is_dir()


def read_rows(
    origin: Path, purpose: str, column: str | None, usual_columns: Sequence[str] = ("messages", "text")
) -> list[Row]:
    """Empty rows are left out. A .txt file is one row."""
    from_hub = is_data_set(origin)
    rows, size = [], 0
    for place, record in _data_set(str(origin), purpose) if from_hub else _files(origin, purpose):
        content = _content(record, place, column, usual_columns)
        if content.strip() if isinstance(content, str) else content:
            rows.append(Row(place, content))
            size += len(str(content))
        if from_hub and size > _DATA_SET_CHARACTERS:
            break
        if size > LIMIT_BYTES:
            raise InputError(f"The {purpose} text {origin} is over the limit of {LIMIT_BYTES >> 20} MiB. Use less.")
    return rows


def files_in(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    """At any depth, hidden ones aside."""
    wanted = set(suffixes)
    found = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in wanted and path.is_file())
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _files(origin: Path, purpose: str) -> Records:
    files = files_in(origin, SUFFIXES) if origin.is_dir() else [origin]
    if not files or files[0].suffix.lower() not in SUFFIXES:
        raise InputError(
            f"The {purpose} text {origin} must be a file in {', '.join(SUFFIXES)}, a folder with some, "
            f"or a data set as {DATA_SET}OWNER/NAME."
        )
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".parquet":
            yield from _parquet(file)
        else:
            yield from _PARSERS[suffix](read_text(file, f"{purpose} text", LIMIT_BYTES), file)


def _json_lines(text: str, file: Path) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{file}, line {number}"
            yield place, _json(line, place, "Give one object on each line.")


def _json_list(text: str, file: Path) -> Records:
    content = _json(text, str(file), "If it has one object on each line, name it .jsonl.") if text.strip() else []
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{file}, item {number}", record


def _json(text: str, place: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON ({first_line(error)}). {advice}") from error


def _csv(text: str, file: Path) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LIMIT_BYTES))
    text = re.sub(r"\Asep=[,;\t]$", "", text, flags=re.MULTILINE)  # Excel's hint; the header shows the same
    try:
        delimiter = csv.Sniffer().sniff(text.lstrip().partition("\n")[0], ",;\t").delimiter
    except csv.Error:  # a header of one column has none
        delimiter = ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    filled = (cells for cells in reader if "".join(cells).strip())
    try:
        names = next(filled, [])
        for cells in filled:
            place = f"{file}, line {reader.line_num}"
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{place} has {len(cells)} cells, and the header ({abridged(names)}) has {len(names)}. "
                    "Put the header first, and quotes around a text that holds the delimiter."
                )
            if cells != names:
                yield place, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num} is not CSV ({error}). Check its quotes.") from error


def _parquet(file: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file) as table:
            records = (record for batch in table.iter_batches(256) for record in batch.to_pylist())
            yield from ((f"{file}, row {number}", record) for number, record in enumerate(records, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {file} as Parquet ({first_line(error)}). Check the path and the file."
        ) from error


def _data_set(spec: str, purpose: str) -> Records:
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise InputError(f"{spec} needs the `datasets` package. Run `pip install datasets`.") from error
    name, subset, split = [*spec.removeprefix(DATA_SET).split(":"), "", ""][:3]
    try:
        splits = load_dataset(name, subset or None, streaming=True)
        usual = ("train",) if purpose == "calibration" else ("test", "validation")
        split = split or next(each for each in (*usual, *splits) if each in splits)
        if split not in splits:
            raise InputError(f"{name} has no split '{split}'. It has: {abridged(map(str, splits), 10)}.")
        yield from ((f"{spec}, row {number}", record) for number, record in enumerate(splits[split], 1))
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"Cannot open the data set {name} ({first_line(error)[:200]}). "
            f"Write it as {DATA_SET}OWNER/NAME:SUBSET:SPLIT; for a gated one, run `hf auth login`."
        ) from error
    except ConnectionError as error:
        raise MachineError(f"Cannot fetch {name} ({first_line(error)}). Check the network, or give a file.") from error


def _content(record: Any, place: str, column: str | None, usual_columns: Sequence[str]) -> str | list[Any]:
    if record is None or isinstance(record, str):
        return record or ""
    fields = {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    names = [column.strip().lower()] if column else list(usual_columns)
    values = [fields[name] for name in names if name in fields]
    value = next((value for value in values if value not in (None, "", [])), "")
    if not values or not isinstance(value, str | list):
        wanted = (
            f"a '{column}' string or list"
            if column
            else " or ".join(f"a '{name}'" for name in reversed(names)) + " column"
        )
        hint = suggestion(names[-1], fields) if column else " Name another with --text-column."
        raise InputError(f"{place} needs {wanted}. It has: {', '.join(fields)[:120]}.{hint}")
    return value if isinstance(value, str) else [_tidied(message) for message in value]


def _tidied(message: Any) -> Any:
    """Many chat templates drop a message whose role or content they do not recognise."""
    if not isinstance(message, Mapping):
        return message
    fields = {str(key).strip().lower(): value for key, value in message.items()}
    return fields | {"role": fields["role"].strip().lower()} if isinstance(fields.get("role"), str) else fields


_PARSERS = {
    ".txt": lambda text, file: iter([(str(file), text)]),
    ".jsonl": _json_lines,
    ".json": _json_list,
    ".csv": _csv,
}
