"""Reads users' texts and chats as rows: from a file, a folder of files, or a dataset on the Hugging Face Hub."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from qtool.common.errors import InputError, MachineError, abridged, first_line
from qtool.inputs.columns import columns_note, contents_with, other_text_columns
from qtool.inputs.data_files import PLAIN_SUFFIXES, SPANS, SUFFIXES, WHOLE_BYTES, DataFile, Records, kind_of
from qtool.inputs.shapes import COLUMNS_ADVICE, Chat, Reading, read_record
from qtool.numeric.sampling import evenly

SAMPLE_CHARACTERS = 1 << 20
"""The least number of characters sampled from data over twice this long. Tokenizing them takes about 200 MB."""
DATA_SET = "hf:"
_DATA_SET_CHARACTERS = 4 << 20
"""The characters read from the start of a streamed dataset, which may be endless."""
_MOST_FILES = 1024
_NON_DATA_FILES = re.compile(
    r"(licen[cs]e|notice|copying|readme|changelog|requirements|dataset_infos?|dataset_dict|state|metadata)([_.-].*)?"
)


@dataclass(frozen=True)
class Row:
    place: str
    content: str | Chat


@dataclass
class Rows:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_data_set(origin: Path) -> bool:
    """True if a path names a hub dataset: hf:OWNER/NAME, or OWNER/NAME if that cannot be a mistyped path."""
    looks_like_an_id = bool(re.fullmatch(r"\w[\w.-]*/\w[\w-]*(:[\w.-]*){0,2}", origin.as_posix()))
    is_bare_id = looks_like_an_id and not origin.parent.exists()
    return (str(origin).startswith(DATA_SET) or is_bare_id) and not origin.exists()


def is_plain_text(origin: Path) -> bool:
    return kind_of(origin) in PLAIN_SUFFIXES and not origin.is_dir()


def read_rows(
    origin: Path, purpose: str, columns: Sequence[str] = (), wanted: int = SAMPLE_CHARACTERS, *, strict: bool = True
) -> Rows:
    """Reads the non-empty rows of a data source, sampling about `wanted` characters. Plain text is one row.

    Unless `columns` names some, every text column is read, and each extra one gives rows of its own.
    With `strict`, a row must have a column of a known schema, such as `text` or `messages`.
    """
    found = Rows()
    by_place, is_partial = read_records(origin, purpose, columns, wanted, found.notes, strict=strict)
    readings = [reading for _, reading in by_place]
    added = [] if columns else other_text_columns(readings)
    seen = set()
    for place, reading in by_place:
        for content in contents_with(reading, added):
            is_empty = not len(content.strip() if isinstance(content, str) else content)
            # A column that is the same in every row, such as an instruction, counts once.
            if is_empty or (added and repr(content) in seen):
                continue
            if added:
                seen.add(repr(content))
            found.rows.append(Row(place, _sampled(content, wanted) if isinstance(content, str) else content))
            is_partial |= len(found.rows[-1].content) < len(content)
    if not found.rows and (unread := dict.fromkeys(name for reading in readings for name in reading.others)):
        raise InputError(f"Found no text in the columns of {origin}: {abridged(unread, 20)}. {COLUMNS_ADVICE}")
    found.notes += columns_note(purpose, readings, added)
    total = sum(len(row.content) for row in found.rows)
    if total > 2 * wanted:
        found.rows = evenly(found.rows, max(1, len(found.rows) * wanted // total))
        is_partial = True
    if is_partial:
        found.notes.append(f"The {purpose} data is large, so its samples come from a part of it.")
    return found


def read_records(
    origin: Path, purpose: str, columns: Sequence[str], wanted: int, notes: list[str], *, strict: bool
) -> tuple[list[tuple[str, Reading]], bool]:
    """Returns (location, parsed row) pairs, and whether they are only a part of the data. Adds to `notes`."""
    found = []
    is_partial = False
    if is_data_set(origin):
        sources = [_data_set(str(origin), purpose)]
        room = max(_DATA_SET_CHARACTERS, wanted)
    else:
        paths = _data_files(origin, purpose, notes)
        files = [DataFile(path, columns, max(wanted // len(paths), 64 * SPANS)) for path in evenly(paths, _MOST_FILES)]
        sources = [file.records() for file in files]
        room = max(WHOLE_BYTES, 2 * wanted)
        is_partial = len(files) < len(paths) or any(file.path.is_file() and file.is_large for file in files)
    for index, records in enumerate(sources):
        allowance = room // (len(sources) - index)  # what one file leaves goes to the others
        for place, record in records:
            reading = read_record(record, place, columns, strict=strict)
            if columns:  # only the names of the others are needed
                reading = reading._replace(others={name: [] for name in reading.others})
            found.append((place, reading))
            parts = chain(reading.contents, *reading.others.values())
            size = max(1, min(sum(map(len, parts)), 2 * wanted))
            allowance -= size
            room -= size
            if allowance < 0:
                is_partial = True
                break
        room = max(room, 0)
    return found, is_partial


def _sampled(text: str, wanted: int) -> str:
    if len(text) <= 2 * wanted:
        return text
    return "\n".join(text[start : start + wanted // SPANS] for start in evenly(range(len(text)), SPANS))


def files_in(folder: Path, suffixes: Collection[str] = ()) -> list[Path]:
    """Lists a folder's files recursively, without hidden ones. Empty `suffixes` allow every extension."""
    found = (path for path in sorted(folder.rglob("*")) if not suffixes or path.suffix.lower() in suffixes)
    found = (path for path in found if path.is_file())
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _data_files(origin: Path, purpose: str, notes: list[str]) -> list[Path]:
    """Lists the data files at a path. Markdown next to tabular files is skipped as their documentation."""
    every = files_in(origin) if origin.is_dir() else [origin]
    files = [file for file in every if kind_of(file) in SUFFIXES]
    if origin.is_dir():
        files = [file for file in files if not _NON_DATA_FILES.fullmatch(file.name.lower())]
        if any(kind_of(file) not in PLAIN_SUFFIXES for file in files):
            files = [file for file in files if kind_of(file) not in (".md", ".markdown")]
        read = abridged((str(file.relative_to(origin)) for file in files), 8)
        skipped = abridged((str(file.relative_to(origin)) for file in sorted({*every} - {*files})), 8)
        notes.append(f"The {purpose} files are {read}." + (f" Not read: {skipped}." if skipped else ""))
    if not files:
        raise InputError(
            f"The {purpose} text {origin} must be a file in {', '.join(SUFFIXES)}, compressed or not, "
            f"a folder with some, or a data set as {DATA_SET}OWNER/NAME."
        )
    return files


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
            f"There is no such file, and no data set {name} can be opened ({first_line(error)[:200]}). "
            f"Write it as {DATA_SET}OWNER/NAME:SUBSET:SPLIT; for a gated one, run `hf auth login`."
        ) from error
    except ConnectionError as error:
        raise MachineError(f"Cannot fetch {name} ({first_line(error)}). Check the network, or give a file.") from error
