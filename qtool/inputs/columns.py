"""Finds the columns of a dataset that hold text, so that they are read whether or not their names are known."""

import re
from collections.abc import Iterable, Sequence

from qtool.common.errors import abridged
from qtool.inputs.shapes import Chat, Reading

_ALWAYS_TEXT_COLUMNS = re.compile(
    r"(query|question|pos|neg|positive|negative|anchor|passage|document|sentence|text)s?[_ ]?\d*"
)
_NEVER_ADDED = ("rejected",)
"""Columns that are never read. In preference data, the chosen answer is what the model will see."""
_WORD = re.compile(r"(?<!\S)\W*[^\W\d_]+(?![\w/=-]|[.:]\S)")
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")
"""Matches scripts written without spaces: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese."""
_FEWEST_WORDS = 4
_CHARACTERS_A_WORD = 2
_LOOKED_AT_CHARACTERS = 400


def other_text_columns(readings: Sequence[Reading]) -> list[str]:
    """Returns the text columns outside the rows' known schema. Ids, labels, links and dates have too few words."""
    found: dict[str, None] = {}
    for reading in readings:
        for name, parts in reading.others.items():
            is_new = name not in found and name not in _NEVER_ADDED
            if is_new and parts and (_ALWAYS_TEXT_COLUMNS.fullmatch(name) or any(map(_is_text, parts))):
                found[name] = None
    return list(found)


def contents_with(reading: Reading, columns: Iterable[str]) -> list[str | Chat]:
    """Returns a row's texts and chats, followed by those in `columns` that do not repeat them."""
    known = "\n".join(map(str, reading.contents))
    added = (part for name in columns for part in reading.others.get(name, ()))
    return [*reading.contents, *(part for part in added if str(part) not in known)]


def columns_note(purpose: str, readings: Sequence[Reading], added: Sequence[str]) -> list[str]:
    read = dict.fromkeys([*(name for reading in readings for name in reading.columns), *added])
    left_out = dict.fromkeys(name for reading in readings for name in reading.others if name not in read)
    if not (read or left_out):
        return []
    note = f"Columns of the {purpose} data that are read: {abridged(read, 20) or 'none'}."
    return [f"{note} Left out: {abridged(left_out, 20)}." if left_out else note]


def _is_text(part: str | Chat) -> bool:
    start = str(part)[:_LOOKED_AT_CHARACTERS]
    words = len(_WORD.findall(start)) + len(_WITHOUT_SPACES.findall(start)) / _CHARACTERS_A_WORD
    is_code = "\n" in start.strip()
    return isinstance(part, Chat) or is_code or words >= _FEWEST_WORDS
