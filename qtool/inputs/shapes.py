"""Parses a dataset row in any common schema (OpenAI, ShareGPT, Alpaca, preference pairs) into a text or a chat."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from qtool.common.errors import InputError, suggestion

Message = dict[str, Any]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "input")
_ANSWER_COLUMNS = ("chosen", "output", "completion", "response", "solution", "answer")
_ROLES = {
    "human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool",
    "developer": "system",
}  # fmt: skip
_SHAPES = "'text'; 'messages' or 'conversations'; 'instruction' or 'prompt', with 'output', 'completion' or 'chosen'"
COLUMNS_ADVICE = "Name those to read with --calib-column, or with --text-column for the evaluation too."


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    def __len__(self) -> int:
        """Returns the chat's approximate length in characters."""
        return sum(len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in self.messages)

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (message["content"] for message in self.messages)))


def is_known_header(names: Collection[str], columns: Sequence[str]) -> bool:
    named = {column_name(name) for column in columns for name in (column, *column.split(","))}
    known = named or {"text", *_CHAT_COLUMNS, *_PROMPT_COLUMNS, *_ANSWER_COLUMNS}
    return bool(known & set(map(column_name, names)))


def column_name(name: object) -> str:
    return str(name).strip().lower()


class Reading(NamedTuple):
    """The texts and chats parsed from one dataset row."""

    contents: list[str | Chat]
    columns: list[str]
    """The names of the columns from which the row's contents were taken."""
    others: dict[str, list[str | Chat]]
    """The texts and chats in each remaining non-empty column. A number or an image gives an empty list."""


def read_record(record: Any, place: str, columns: Sequence[str], *, strict: bool = True) -> Reading:
    """Parses one dataset row. If `columns` are given only those are read, and otherwise its schema decides."""
    if isinstance(record, list):
        return Reading([_chat(record, {}, place)], [], {})
    if not isinstance(record, Mapping):
        return Reading([_as_text(record, place)], [], {})
    every = {column_name(key): value for key, value in record.items()}
    if len(every) < len(record):
        raise InputError(f"{place} has a column twice ({', '.join(map(str, record))[:120]}). Rename one of the two.")
    fields = {name: value for name, value in every.items() if value not in (None, "", [])}
    if columns:
        used = _named_columns(columns, every, place)
        contents = [part for name in used if name in fields for part in _cell(fields[name], fields, place)]
    elif strict and fields and not is_known_header(every, ()):
        found = ", ".join(every)[:120]
        raise InputError(f"{place} needs a column that qtool knows: {_SHAPES}. It has: {found}. {COLUMNS_ADVICE}")
    else:
        contents, used = _read_by_schema(fields, place)
    if any(isinstance(content, Chat) for content in contents):
        used += [name for name in ("system", "tools") if name in fields]
    return Reading(contents, used, {name: _nested_texts(fields[name], place) for name in fields if name not in used})


def _named_columns(columns: Sequence[str], every: Collection[str], place: str) -> list[str]:
    """Resolves the user's column names. Commas separate names, unless a column's own name contains them."""
    whole = list(map(column_name, columns))
    wanted = whole if set(whole) <= set(every) else [part.strip() for name in whole for part in name.split(",")]
    if missing := next((name for name in wanted if name not in every), None):
        found = ", ".join(every)[:120]
        raise InputError(f"{place} has no '{missing}' column. It has: {found}.{suggestion(missing, every)}")
    return wanted


def _read_by_schema(fields: Mapping[str, Any], place: str) -> tuple[list[str | Chat], list[str]]:
    kinds = _CHAT_COLUMNS, _PROMPT_COLUMNS, _ANSWER_COLUMNS
    chat, asking, answering = (next((name for name in names if name in fields), "") for names in kinds)
    if chat:
        return [_chat(_parsed(fields[chat]), fields, place)], [chat]
    if "text" in fields:
        return [_as_text(fields["text"], place)], ["text"]
    asked = _parsed(fields.get(asking))
    answered = _parsed(fields.get(answering))
    if _is_a_list_of_texts(answered):
        answering = ""
        answered = None
    used = [name for name in (asking, answering) if name]
    if asked is None and not isinstance(answered, list):
        return [_as_text(answered, place)], used
    if asked is not None and (not isinstance(asked, list) or _is_a_list_of_texts(asked)):
        details = [name for name in ("input", "context") if name in fields and name != asking]
        parts = (_as_text(fields[name], place) for name in (asking, *details))
        asked = [{"role": "user", "content": "\n\n".join(parts)}]
        used = [*used, *details]
    return [_exchange(asked or [], answered, fields, place)], used


def _exchange(asked: list[Any], answered: Any, fields: Mapping[str, Any], place: str) -> Chat:
    """Builds a chat from an Alpaca row, a prompt and completion, or a preference pair's chosen answer."""
    if isinstance(answered, list):
        repeats_the_prompt = any(_message(each, place)["role"] == "user" for each in answered)
        return _chat(answered if repeats_the_prompt else [*asked, *answered], fields, place)
    replies = [] if answered is None else [{"role": "assistant", "content": answered}]
    return _chat([*asked, *replies], fields, place)


def _cell(value: Any, fields: Mapping[str, Any], place: str) -> list[str | Chat]:
    value = _parsed(value)
    if _is_a_list_of_texts(value):
        return list(value)
    return [_chat(value, fields, place) if isinstance(value, list) else _as_text(value, place)]


def _nested_texts(value: Any, place: str) -> list[str | Chat]:
    value = _parsed(_parsed(value), dict)
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        with suppress(InputError):
            return [_chat(value, {}, place)]
    if isinstance(value, list | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
        return [text for part in parts for text in _nested_texts(part, place)]
    return [value] if isinstance(value, str) else []


def _is_a_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, str) for part in value)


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
    """Normalizes a message for chat templates, many of which silently drop unknown roles and content."""
    fields = {column_name(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    fields = _without_nulls(fields)
    speaker = column_name(fields.pop("role", None) or fields.pop("from", ""))
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if not speaker or (content is None and fields and not fields.get("tool_calls")):
        raise InputError(f"{place}: a message needs 'role' and 'content', or 'from' and 'value', not {str(turn)[:80]}.")
    if speaker == "function_call" and isinstance(call := _parsed(content, dict), dict):  # ShareGPT's way to call a tool
        content = None
        fields["tool_calls"] = [{"type": "function", "function": call}]
    calls: Any = _parsed(fields.pop("tool_calls", None))
    if calls:
        fields["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": _ROLES.get(speaker, speaker), "content": _as_text(content, place), **fields}


class ParsedArguments(dict[str, Any]):
    """A tool call's parsed arguments, which also keeps their original JSON text."""

    def __init__(self, arguments: Mapping[str, Any], text: str) -> None:
        super().__init__(arguments)
        self.text = text


def _tool_call(call: Any) -> Any:
    """Parses a tool call's arguments from OpenAI's JSON text into the object that most chat templates expect."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        return call
    given = function.get("arguments", {})
    arguments = _parsed(given, dict)
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = ParsedArguments(arguments, given)
    return {**call, "function": {**function, "arguments": arguments}}


def _as_text(value: Any, place: str) -> str:
    if _is_a_list_of_texts(value):
        return "\n\n".join(value)
    if isinstance(value, list):  # of parts, where those for images and sounds have no text
        return "".join(_as_text(part.get("text") if isinstance(part, Mapping) else part, place) for part in value)
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, bytes):
        raise InputError(f"{place} holds bytes, and not text. Name another column with --calib-column.")
    return "" if value is None else str(value)


def _parsed(value: Any, kind: type = list) -> Any:
    """Parses a cell that holds a JSON object or list of objects. Any other value is returned unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            objects = found if isinstance(found, list) else [found]
            if isinstance(found, kind) and all(isinstance(part, dict) for part in objects):
                return found
    return value


def _without_nulls(value: Any) -> Any:
    """Removes None values from nested objects. Parquet adds them for every key that any other row has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
