"""Loads the built-in corpus, and mixes windows from its domains (prose, code, chat and so on) in fixed shares."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from qtool.inputs.batches import Purpose
from qtool.inputs.chat_form import COMPARED_CHARACTERS, ChatForm, TemplateError
from qtool.inputs.shapes import Chat
from qtool.numeric.sampling import evenly

CORPUS = Path(__file__).with_name("corpus")
_FILES: dict[Purpose, dict[str, tuple[str, ...]]] = {
    "calibration": {
        "reference": ("reference.txt",),
        "prose": ("prose.txt", "talk.txt", "web.txt"),
        "code": ("code.txt", "technical.txt"),
        "multilingual": ("more-languages.txt", "languages.txt"),
        "chat": ("chats.jsonl",),
        "tools": ("tools.jsonl",),
        "thinking": ("thinking.jsonl",),
    },
    "evaluation": {
        "prose": ("prose.txt",),
        "chat": ("chats.jsonl",),
        "code": ("code.txt",),
        "multilingual": ("languages.txt",),
    },
}
_MOSTLY_ENGLISH = {
    "calibration": ("languages.txt", "prose.txt", "talk.txt", "technical.txt", "web.txt"),
    "evaluation": ("prose.txt", "code.txt"),
}
SHARES: dict[Purpose, dict[str, float]] = {
    "calibration": {"reference": 20, "prose": 12, "code": 13, "multilingual": 12, "chat": 7, "tools": 7, "thinking": 3},
    "evaluation": dict.fromkeys(_FILES["evaluation"], 1),
}
"""The share of each domain in the built-in data. A domain that the chat template cannot render is left out."""
SHARES_BESIDE_OWN_DATA = {"code": 4, "multilingual": 4, "tools": 2, "chat": 2, "reference": 1.5, "thinking": 1}
"""The share of each domain in the built-in text added to a user's data, which is most often English prose or chat."""

Window = list[int]


def builtin_text(purpose: Purpose) -> str:
    """Returns mostly English built-in text as one string, for a model that is not a causal LM."""
    return "\n".join(_read(purpose, file) for file in _MOSTLY_ENGLISH[purpose])


def mixed_windows(
    tokenizer: Any, purpose: Purpose, shares: Mapping[str, float], count: int, length: int, opening: list[int]
) -> tuple[list[tuple[str, Window]], int]:
    """Returns up to `count` (domain, token window) pairs, and the number of tokens available.

    `opening` starts each plain-text window. If a domain runs out, the others fill in. Calibration windows are sorted by
    domain, to be subsampled evenly. Evaluation measures layers on its first windows, so its domains take turns.
    """
    supply = {kind: _windows_of(tokenizer, purpose, kind, length, opening) for kind in shares}
    turns = sorted(
        ((2 * place + 1) / shares[kind], order, kind)
        for order, (kind, windows) in enumerate(supply.items())
        for place in range(len(windows))
    )
    kinds = [kind for _, _, kind in turns[:count]]
    if purpose == "calibration":
        kinds.sort(key=list(shares).index)
    taken = {kind: iter(evenly(windows, kinds.count(kind))) for kind, windows in supply.items()}
    return [(kind, next(taken[kind])) for kind in kinds], len(turns) * length


def _windows_of(tokenizer: Any, purpose: Purpose, kind: str, length: int, opening: list[int]) -> list[Window]:
    form = ChatForm(tokenizer)
    files = _FILES[purpose][kind]
    if files[0].endswith(".txt"):
        return _cut(form.encode("\n".join(_read(purpose, file) for file in files)), length, opening)
    if (kind == "tools" and not form.takes_tools) or (kind == "thinking" and not form.thought):
        return []
    rows = map(json.loads, _read(purpose, files[0]).splitlines())
    chats = [Chat(row["messages"], row.get("tools")) for row in rows]
    if texts := [text for chat in chats if tokenizer.chat_template and (text := _rendered(form, chat))]:
        return _chat_windows([form.encode(text) for text in texts], length)
    return _cut(form.encode("\n\n".join(map(str, chats))), length, opening) if kind == "chat" else []


def _rendered(form: ChatForm, chat: Chat) -> str | None:
    """Renders a chat, without its system message if need be. Returns None if the template fails or drops text."""
    without_system = Chat([message for message in chat.messages if message["role"] != "system"], chat.tools)
    for each in (chat, without_system):
        with suppress(TemplateError):
            if chat.messages[-1]["content"].strip()[-COMPARED_CHARACTERS:] in (text := form.whole(each)):
                return text
    return None


def _cut(ids: list[int], length: int, opening: list[int]) -> list[Window]:
    step = length - len(opening)
    return [opening + ids[start : start + step] for start in range(0, len(ids) - step + 1, step)]


def _chat_windows(chats: list[list[int]], length: int) -> list[Window]:
    """Cuts chats into windows. Each chat starts one, later chats fill its last, and no token is used thrice."""
    windows: list[Window] = []
    unused = 0
    for index, ids in enumerate(chats):
        count = max(1, round(len(ids) / length))
        if count * length <= (unused := unused + 2 * len(ids)):
            following = chain.from_iterable(islice(cycle(chats), index, None))
            windows += _cut(list(islice(following, count * length)), length, [])
            unused -= count * length
    return windows


def _read(purpose: Purpose, file: str) -> str:
    return (CORPUS / purpose / file).read_text(encoding="utf-8")
