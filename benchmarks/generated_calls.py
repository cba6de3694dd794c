"""Right tool calls by transformers' own generation and a JSON parser, to hold qtool's one-pass count against.

It reads calls in <tool_call> tags, as Granite 4, SmolLM3 and Qwen write them.
"""

import json
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qtool.evaluation.checks.tool_requests import REQUESTS, offered_tools
from qtool.model.streaming.whole import whole_model
from qtool.outputs.written import Written

_REPLY_TOKENS = 48


def right_replies(source: str, folder: Path | None) -> int:
    """Of the quantized model in `folder`, or else of the float one."""
    if folder:
        written = Written.open(folder)
        model = whole_model(written.outline, written.weights, folder, torch.device("cpu"))
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": request.text}], offered_tools(index), **options)
        for index, request in enumerate(REQUESTS)
    ]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, add_special_tokens=False)
    generated = model.generate(**batch, max_new_tokens=_REPLY_TOKENS, do_sample=False)
    replies = tokenizer.batch_decode(generated[:, batch.input_ids.shape[1] :])
    return sum(map(_is_right, REQUESTS, replies))


def _is_right(request, reply: str) -> bool:
    if request.values is None:
        return "<tool_call>" not in reply
    try:
        call = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)[1])
        arguments = json.loads(call["arguments"]) if isinstance(call["arguments"], str) else call["arguments"]
        return (call["name"], arguments) == (request.tool, request.arguments)
    except (TypeError, ValueError, KeyError):
        return False
