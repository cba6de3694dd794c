"""Whether a model makes the right call for each built-in request, in its chat template's own form."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from qtool.evaluation.teacher_forcing import Script, Seen, continued
from qtool.evaluation.tool_requests import REQUESTS, ToolRequest, offered_tools
from qtool.inputs.chat_form import ChatForm, TemplateError
from qtool.inputs.shapes import Chat
from qtool.schema.report import Reply, ToolCalls


class Case(NamedTuple):
    request: ToolRequest
    prompt: list[int]
    call: list[int]
    """For a request that needs no tool, just the start that every call has."""

    ending: list[int]
    """What the template writes after a call, up to the token that ends the turn."""
    stops: frozenset[int]

    def is_right(self, seen: list[Seen]) -> bool:
        """A call is right only if the turn then ends, at the template's own stop token or at another."""
        makes_the_call = all(each.is_first for each in seen[: len(self.call)])
        if self.request.values is None:
            return not makes_the_call
        after = seen[len(self.call) :]
        last = next((each for each in after if each.first_choice in self.stops or not each.is_first), None)
        return makes_the_call and (last is None or last.first_choice in self.stops)

    @property
    def reply(self) -> list[int]:
        return self.call + self.ending


@dataclass(frozen=True)
class ToolTest:
    form: ChatForm
    cases: list[Case]

    @classmethod
    def of(cls, form: ChatForm, stops: Collection[int]) -> "ToolTest | None":
        """Returns None where the chat template takes no tools, or does not show how a call is written."""
        try:
            cases = [_case(form, index, frozenset(stops)) for index in range(len(REQUESTS))] if form.takes_tools else []
        except TemplateError:
            return None
        return cls(form, cases) if cases else None

    @property
    def scripts(self) -> list[Script]:
        return [Script(each.prompt + each.reply, list(enumerate(each.reply, len(each.prompt)))) for each in self.cases]

    def result(self, expected: list[list[Seen]], found: list[list[Seen]]) -> tuple[ToolCalls, Case | None]:
        """From what the float model and the quantized one did. With the case that is shown as a failure."""
        both = list(zip(self.cases, expected, found, strict=True))
        float_right = [case for case, seen, _ in both if case.is_right(seen)]
        right = [case for case, _, seen in both if case.is_right(seen)]
        lost = [(case, seen) for case, _, seen in both if case in float_right and case not in right]
        counts = ToolCalls(
            cases=len(both),
            float=len(float_right),
            quantized=len(right),
            float_calls=sum(case.request.values is not None for case in float_right),
            quantized_calls=sum(case.request.values is not None for case in right),
            failure=self._side_by_side(*lost[0]) if lost else None,
        )
        return counts, lost[0][0] if lost else None

    def _side_by_side(self, case: Case, seen: list[Seen]) -> Reply:
        """The quantized model's reply is known up to the token with which it leaves the written one."""
        kept = next((place for place, each in enumerate(seen) if not each.is_first), len(seen) - 1)
        start = self.form.decode([each.first_choice for each in seen[: kept + 1]])
        right = "(a reply with no call)" if case.request.values is None else self.form.decode(case.call)
        return Reply(prompt=case.request.text, float=right, quantized=f"{start} ...")


def _case(form: ChatForm, index: int, stops: frozenset[int]) -> Case:
    request = REQUESTS[index]
    chat = Chat([{"role": "user", "content": request.text}], offered_tools(index))
    prompt, call = form.with_a_call(chat, request.tool, request.arguments)
    prompt_ids = form.encode(prompt)
    ids = continued(form, prompt, call)
    if request.values is None:
        # Up to the tool's name, since any tool would be wrong. Where the name comes first, only this tool counts.
        before_name = call.partition(request.tool)[0]
        shared = sum(before_name.startswith(form.decode(ids[: count + 1])) for count in range(len(ids)))
        return Case(request, prompt_ids, ids[: max(1, shared)], [], stops)
    if ids[-1] in stops:  # the template ends a call with a token of its own
        return Case(request, prompt_ids, ids, [], stops)
    written = continued(form, prompt + call, form.end_of_turn(chat))
    ends = (count for count, token in enumerate(written, 1) if token in stops or token in form.special_ids)
    ending = written[:count] if (count := next(ends, 0)) else sorted(stops)[:1]
    return Case(request, prompt_ids, ids, ending, stops | set(ending[-1:]))
