"""Renders chats, tool calls and reasoning with a model's chat template."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from qtool.common.errors import InputError, first_line
from qtool.inputs.rows import Row
from qtool.inputs.shapes import Chat, Message, ParsedArguments

COMPARED_CHARACTERS = 20
"""A message counts as kept by a chat template if this many of its last characters are in the output."""
_FIXED_DATE = date(2026, 1, 15)
"""The date given to templates that print today's, so that weights do not depend on the day and a run can resume."""
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLACEHOLDER = "\ue000"
# Mistral's templates demand nine letters or digits.
_CALL_ID = "call00001"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "X"}},
            "required": ["x"],
        },
    },
}
_CALLS_BY_INSTRUCTION = {"<tool_call>": "<tool_call>\n{}\n</tool_call>", "<|tool_call|>": "<|tool_call|>[{}]"}
"""Tool-call formats by tag, for templates that ask for the tag in their system prompt but never render a call."""


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


_THINKING_TAGS = {
    "</think>": ThinkingTags("<think>\n", "\n</think>\n\n"),
    "<think>": ThinkingTags("<think>\n", "\n</think>\n\n"),
    "[THINK]": ThinkingTags("[THINK]", "[/THINK]"),
    "</seed:think>": ThinkingTags("<seed:think>", "</seed:think>"),
    "<|channel>thought": ThinkingTags("<|channel>thought\n", "<channel|>"),
    "<|channel|>analysis": ThinkingTags(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
}
"""The delimiters of a model's reasoning, keyed by a marker to look for in its chat template's source."""


class TemplateError(Exception):
    """Wraps whatever exception a model's chat template raises."""


def rendered(tokenizer: Any, chat: Chat, **switches: bool) -> str:
    """Applies a chat template, and retries with tool-call arguments as JSON text, which some templates need."""
    try:
        return _applied(tokenizer, chat, switches)
    except TemplateError:
        if not any(message.get("tool_calls") for message in chat.messages):
            raise
        return _applied(tokenizer, Chat(list(map(_with_arguments_as_text, chat.messages)), chat.tools), switches)


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), dict):
            original = arguments.text if isinstance(arguments, ParsedArguments) else None
            text = original or json.dumps(arguments, ensure_ascii=False)
            call = call | {"function": function | {"arguments": text}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message


def _applied(tokenizer: Any, chat: Chat, switches: dict[str, bool]) -> str:
    try:
        source = tokenizer.get_chat_template(tools=chat.tools)
        template = _TODAY.sub(lambda found: repr(_FIXED_DATE.strftime(found[2])), source)
        options = {"chat_template": template, "tools": chat.tools, "tokenize": False}
        return str(tokenizer.apply_chat_template(chat.messages, **options, **switches))
    except Exception as error:
        raise TemplateError(str(error)) from error


class ChatForm:
    """Renders prompts and replies with a chat template. Raises `TemplateError` if it fails or is missing."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def takes_tools(self) -> bool:
        try:
            return "probe_tool" in self._text(Chat([{"role": "user", "content": "Hello"}], [_PROBE_TOOL]))
        except TemplateError:
            return False

    @cached_property
    def thought(self) -> ThinkingTags | None:
        source = str(self._tokenizer.chat_template)
        return next((thought for sign, thought in _THINKING_TAGS.items() if sign in source), None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def start_ids(self) -> list[int]:
        """Returns the BOS token in a list if the tokenizer puts it before a text, or else an empty list."""
        return [each for each in self._tokenizer("a").input_ids[:1] if each == self._tokenizer.bos_token_id]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def before_an_answer(self, chat: Chat) -> str:
        """Returns the generation prompt with thinking switched off, or closed at once if it cannot be."""
        prompt = self._text(chat, add_generation_prompt=True)
        return prompt + self.thought.closing if self.thought and _ends_open(prompt, self.thought) else prompt

    def before_a_thought(self, chat: Chat) -> str:
        assert self.thought
        prompt = self._text(chat, add_generation_prompt=True, thinks=True)
        return prompt if _ends_open(prompt, self.thought) else prompt + self.thought.opening

    def with_a_call(self, chat: Chat, name: str, arguments: dict[str, Any]) -> tuple[str, str]:
        """Returns the generation prompt, and the text that the model would then write to call a tool."""
        prompt = self.before_an_answer(chat)
        opening, ending = self._around_a_reply(chat)
        call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
        whole = self._text(_followed_by(chat, {"role": "assistant", "content": "", "tool_calls": [call]}))
        if whole.startswith(opening) and opening.startswith(prompt):
            prompt = opening  # which may go on with an empty thought
        start = len(prompt) if whole.startswith(prompt) else shared_start(whole, opening)
        if name in (written := whole[start:].removesuffix(ending).rstrip()):
            return prompt, written
        for tag, form in _CALLS_BY_INSTRUCTION.items():
            if tag in prompt:
                return prompt, form.format(json.dumps(call["function"], ensure_ascii=False))
        raise TemplateError("it does not show how a tool is called")

    def end_of_turn(self, chat: Chat) -> str:
        return self._around_a_reply(chat)[1]

    @cached_property
    def special_ids(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {index for index, token in added if token.special} | set(self._tokenizer.all_special_ids)

    def whole(self, chat: Chat) -> str:
        """Renders a whole chat as the model would write it, with the reasoning that many templates drop."""
        *asked, last = chat.messages
        if self.thought and (thinking := last.get("reasoning_content")):
            before = Chat(asked, chat.tools)
            reply = f"{thinking}{self.thought.closing}{last['content']}"
            return self.before_a_thought(before) + reply + self.end_of_turn(before)
        messages: list[Message] = []
        for message in chat.messages:
            messages.append(self._with_its_call_shown(message, Chat(messages, chat.tools)))
        return self._text(Chat(messages, chat.tools))

    def _with_its_call_shown(self, message: Message, earlier: Chat) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": _CALL_ID}
        if not message.get("tool_calls"):
            return message
        call = message["tool_calls"][0] | {"id": _CALL_ID}
        message = message | {"tool_calls": [call]}
        name = call["function"]["name"]
        if self._text(_followed_by(earlier, message)).count(name) > self._text(earlier).count(name):
            return message
        return {"role": "assistant", "content": self.with_a_call(earlier, name, call["function"]["arguments"])[1]}

    def _around_a_reply(self, chat: Chat) -> tuple[str, str]:
        text = self._text(_followed_by(chat, {"role": "assistant", "content": _PLACEHOLDER}))
        opening, _, ending = text.partition(_PLACEHOLDER)
        return opening, ending

    def _text(self, chat: Chat, *, add_generation_prompt: bool = False, thinks: bool = False) -> str:
        switches = {"enable_thinking": thinks, "thinking": thinks} if self.thought else {}
        return rendered(self._tokenizer, chat, add_generation_prompt=add_generation_prompt, **switches)


class Renderer:
    """Turns dataset rows into training text with the chat template, and collects notes on what the template drops."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.notes: dict[str, None] = {}

    def text(self, row: Row) -> str:
        return encodable(row.content if isinstance(row.content, str) else self._rendered(row.content, row.place))

    def _rendered(self, chat: Chat, place: str) -> str:
        if not self._tokenizer.chat_template:
            self.notes["The model has no chat template, so each chat's messages are joined as plain text."] = None
            return str(chat)
        try:
            text = rendered(self._tokenizer, chat)
        except TemplateError as error:
            cause = first_line(error)[:120]
            raise InputError(f"{place}: the chat template fails ({cause}). Fix the row, or give 'text'.") from error
        # By their ends, since a template may cut the reasoning from the start of a reply.
        ends = {message["role"]: message["content"].strip()[-COMPARED_CHARACTERS:] for message in chat.messages}
        dropped = [role for role, end in ends.items() if end and end not in text]
        if dropped and len(dropped) == sum(map(bool, ends.values())):
            roles = ", ".join(ends)
            raise InputError(f"{place}: the chat template drops all its messages. Check their roles: {roles}.")
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        for what, items in (("tools", chat.tools or []), ("tool calls", calls)):
            if any(name not in text for name in _function_names(items)):
                self.notes[f"The model's chat template leaves out the data's {what}, as it would in training."] = None
        for role in dropped:
            self.notes[f"The model's chat template leaves out, or rewrites, the data's '{role}' messages."] = None
        return text


def _function_names(tools_or_calls: list[Any]) -> list[str]:
    functions = (item.get("function", item) for item in tools_or_calls if isinstance(item, dict))
    return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]


def encodable(text: str) -> str:
    """Replaces lone surrogates, which JSON can spell and tokenizers refuse."""
    return text.encode(errors="replace").decode()


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two strings or token lists."""
    shortest = min(len(one), len(other))
    return next((place for place in range(shortest) if one[place] != other[place]), shortest)


def _followed_by(chat: Chat, message: Message) -> Chat:
    return Chat([*chat.messages, message], chat.tools)


def _ends_open(prompt: str, thought: ThinkingTags) -> bool:
    return prompt.rstrip().endswith(thought.opening.strip())
