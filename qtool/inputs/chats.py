"""Chats as the text that a trainer would make of them."""

from typing import Any

from qtool.common.errors import InputError, first_line
from qtool.inputs.chat_form import TemplateError, rendered
from qtool.inputs.rows import Row
from qtool.inputs.shapes import Chat

_COMPARED_CHARACTERS = 20


class Renderer:
    """Through the model's chat template. `notes` says what of the data the template has no place for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.notes: dict[str, None] = {}

    def text(self, row: Row) -> str:
        text = row.content if isinstance(row.content, str) else self._rendered(row.content, row.place)
        return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair; tokenizers refuse it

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
        ends = {message["role"]: message["content"].strip()[-_COMPARED_CHARACTERS:] for message in chat.messages}
        dropped = [role for role, end in ends.items() if end and end not in text]
        if dropped and len(dropped) == sum(map(bool, ends.values())):
            raise InputError(
                f"{place}: the chat template drops all its messages. Check their roles: {', '.join(ends)}."
            )
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        for what, items in (("tools", chat.tools or []), ("tool calls", calls)):
            if any(name not in text for name in _names(items)):
                self.notes[f"The model's chat template leaves out the data's {what}, as it would in training."] = None
        for role in dropped:
            self.notes[f"The model's chat template leaves out, or rewrites, the data's '{role}' messages."] = None
        return text


def _names(tools_or_calls: list[Any]) -> list[str]:
    functions = (item.get("function", item) for item in tools_or_calls if isinstance(item, dict))
    return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]
