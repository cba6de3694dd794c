"""From a row of a data set, in any of the usual shapes, to a text or a chat."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qtool.common.errors import InputError, suggestion

Message = dict[str, Any]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ASKING = ("instruction", "prompt", "question")
_ANSWERING = ("chosen", "output", "completion", "response", "answer")
_ROLES = {
    "human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool",
    "developer": "system",
}  # fmt: skip
_SHAPES = "'text'; 'messages' or 'conversations'; 'instruction' or 'prompt', with 'output', 'completion' or 'chosen'"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    def __len__(self) -> int:
        """In characters, about."""
        return sum(len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in self.messages)


def is_known_header(names: Collection[str], columns: Sequence[str]) -> bool:
    known = set(map(column_name, columns)) or {"text", *_CHAT_COLUMNS, *_ASKING, *_ANSWERING}
    return bool(known & set(map(column_name, names)))


def column_name(name: object) -> str:
    return str(name).strip().lower()


def content_of(record: Any, place: str, columns: Sequence[str]) -> str | Chat:
    """Empty for an empty row. Where `columns` are given, the first of them that the row has is read."""
    if isinstance(record, list):
        return _chat(record, {}, place)
    if not isinstance(record, Mapping):
        return _as_text(record, place)
    every = {column_name(key): value for key, value in record.items()}
    fields = {name: value for name, value in every.items() if value not in (None, "", [])}
    if columns:
        wanted = [column_name(column) for column in columns]
        if not set(wanted) & set(every):
            hint = suggestion(wanted[0], every)
            raise InputError(f"{place} has no '{columns[0]}' column. It has: {', '.join(every)[:120]}.{hint}")
        value = _parsed(next((fields[name] for name in wanted if name in fields), ""))
        return _chat(value, fields, place) if isinstance(value, list) else _as_text(value, place)
    if name := next((name for name in _CHAT_COLUMNS if name in fields), None):
        return _chat(_parsed(fields[name]), fields, place)
    if "text" in fields:
        return _as_text(fields["text"], place)
    asked, answered = (
        next((_parsed(fields[n]) for n in names if n in fields), None) for names in (_ASKING, _ANSWERING)
    )
    if asked is not None or "chosen" in fields:
        return _exchange(asked, answered, fields, place)
    if fields and not is_known_header(every, ()):
        raise InputError(
            f"{place} needs a column that qtool knows: {_SHAPES}. It has: {', '.join(every)[:120]}. "
            "Name the one to read with --calib-column, or with --text-column for the evaluation too."
        )
    return "" if answered is None else _as_text(answered, place)


def _exchange(asked: Any, answered: Any, fields: Mapping[str, Any], place: str) -> str | Chat:
    """Alpaca, prompt and completion, or a pair of preferences, of which the chosen answer is read."""
    if asked is None and not isinstance(answered, list):
        return _as_text(answered, place)
    messages = asked if isinstance(asked, list) else []
    if asked is not None and not isinstance(asked, list):
        parts = (_as_text(part, place) for part in (asked, fields.get("input"), fields.get("context")))
        messages = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if isinstance(answered, list):
        repeats_the_prompt = any(_message(each, place)["role"] == "user" for each in answered)
        return _chat(answered if repeats_the_prompt else [*messages, *answered], fields, place)
    replies = [] if answered is None else [{"role": "assistant", "content": answered}]
    return _chat([*messages, *replies], fields, place)


def _chat(turns: Any, fields: Mapping[str, Any], place: str) -> Chat:
    if not isinstance(turns, list):
        raise InputError(f"{place}: a chat must be a list of messages, or its JSON, and this is {str(turns)[:40]!r}.")
    messages = [_message(turn, place) for turn in turns]
    if isinstance(system := fields.get("system"), str) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(fields.get("tools"))
    if tools and not isinstance(tools, list):
        raise InputError(f"{place}: 'tools' must be a list, or its JSON.")
    return Chat(messages, _without_nulls(tools) or None)


def _message(turn: Any, place: str) -> Message:
    """As chat templates expect it. Many drop, without a word, a message whose role or content they do not know."""
    fields = {column_name(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    fields = _without_nulls(fields)
    speaker = column_name(fields.pop("role", None) or fields.pop("from", ""))
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if not speaker or (content is None and fields and not fields.get("tool_calls")):
        raise InputError(
            f"{place}: a message needs 'role' and 'content', or 'from' and 'value', and one is {str(turn)[:80]}."
        )
    if speaker == "function_call" and isinstance(call := _parsed(content, dict), dict):  # ShareGPT's way to call a tool
        content, fields["tool_calls"] = None, [{"type": "function", "function": call}]
    calls: Any = _parsed(fields.pop("tool_calls", None))
    if calls:
        fields["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": _ROLES.get(speaker, speaker), "content": _as_text(content, place), **fields}


def _tool_call(call: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, and chat templates take them as an object."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        return call
    return {**call, "function": {**function, "arguments": _parsed(function.get("arguments", {}), dict)}}


def _as_text(value: Any, place: str) -> str:
    if isinstance(value, list):  # of parts, where those for images and sounds have no text
        return "".join(_as_text(part.get("text") if isinstance(part, Mapping) else part, place) for part in value)
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, bytes):
        raise InputError(f"{place} holds bytes, and not text. Name another column with --calib-column.")
    return "" if value is None else str(value)


def _parsed(value: Any, kind: type = list) -> Any:
    """A table's cell holds a list of objects, or an object, as JSON. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            objects = found if isinstance(found, list) else [found]
            if isinstance(found, kind) and all(isinstance(part, dict) for part in objects):
                return found
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the keys that any has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
