"""What an evaluation checked and what it did not, so that a grade promises no more than was measured."""

from qtool.evaluation.grade import DOMAIN_NAMES, judges_thinking, judges_tool_calls
from qtool.evaluation.suite import EvalSuite
from qtool.inputs.chat_form import ChatForm
from qtool.model.structure.skeleton import Skeleton
from qtool.schema.report import Evaluation


def coverage(found: Evaluation, suite: EvalSuite, skeleton: Skeleton) -> tuple[list[str], list[str]]:
    is_own_data = suite.inputs.origin is not None
    done = {"your own data": is_own_data}
    if found.measure == "next token":
        judged = [name for name, domain in found.domains.items() if domain.is_measured_well]
        done |= {words: name in judged for name, words in DOMAIN_NAMES.items()}
    if not (is_own_data or any(done.values())):
        done[f"{found.tokens:,} predictions on built-in data"] = True
    form = ChatForm(suite.tokenizer)
    if suite.tokenizer and skeleton.continues_text and form.takes_tools:
        done["tool calls"] = judges_tool_calls(found.tool_calls)
    if suite.tokenizer and skeleton.continues_text and form.thought:
        done["the end of thinking"] = judges_thinking(found.thinking)
    if skeleton.sees_images:
        done["images"] = bool(suite.inputs.labels)
    if found.measure == "next token":
        done |= {"generated replies": bool(found.replies), "accuracy on a task": bool(found.tasks)}
        done[f"contexts over {suite.inputs.length:,} tokens"] = False
    return [what for what in done if done[what]], [what for what in done if not done[what]]
