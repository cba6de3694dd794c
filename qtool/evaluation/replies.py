"""Generates greedy replies, and detects the faults that quantization tends to cause in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.inputs.chat_form import ChatForm
from qtool.inputs.prompts import left_padded
from qtool.model.block import cast_floats
from qtool.model.streaming.stream import Batch
from qtool.numeric.products import FastProducts
from qtool.schema.report import Fault, Reply

REPLY_TOKENS = 64
TRANSCRIPT_TOKENS = 160  # thirty seconds of speech are about 100
_PROMPTS_AT_ONCE = 8
_LOOP_SPAN = 24
_LOOP_RUN = 3


@dataclass(frozen=True)
class Generated:
    ids: list[int]
    """The generated token ids, with the stop token and an encoder-decoder's start tokens."""
    text: str
    limit: int
    stopped: bool


def generation_room(positions: int | None, prompt_tokens: int, wanted: int) -> int:
    return min(wanted, positions - prompt_tokens) if positions else wanted


def answer_prompts(model: Any, tokenizer: Any, prompts: Sequence[list[int]], limit: int) -> list[Generated]:
    found = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        found += answer(model, tokenizer, left_padded(prompts[start : start + _PROMPTS_AT_ONCE]), limit)
    return found


@torch.no_grad()
def answer(model: Any, tokenizer: Any, batch: Batch, limit: int) -> list[Generated]:
    """Generates a greedy reply for each row. A model with no decoder, such as a CTC one, gives its argmax tokens."""
    given = {name: cast_floats(part.to(model.device), model.dtype) for name, part in batch.items()}
    given.pop("decoder_input_ids", None)
    with FastProducts():
        if not model.can_generate():
            rows = model(**given).logits.argmax(-1).tolist()
            return [Generated(ids, tokenizer.decode(ids), limit, stopped=True) for ids in rows]
        stops = _stop_tokens(model, tokenizer)
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        options: dict[str, Any] = {"max_new_tokens": limit, "return_dict_in_generate": True}
        if stops and not model.config.is_encoder_decoder:
            options |= {"eos_token_id": stops, "pad_token_id": stops[0]}
        sequences: Tensor = model.generate(**given, **greedy, **options).sequences
    # A decoder's first token may be its stop token too.
    skipped, first_own = (0, 1) if model.config.is_encoder_decoder else (batch["input_ids"].shape[1], 0)
    found = []
    for ids in sequences[:, skipped:].tolist():
        end = next((place + 1 for place in range(first_own, len(ids)) if ids[place] in stops), None)
        text = tokenizer.decode(ids[: end - 1] if end else ids, skip_special_tokens=True)
        found.append(Generated(ids[:end], text.strip(), limit, stopped=end is not None))
    return found


def thinking_tokens(reply: Generated, form: ChatForm) -> int | None:
    """Returns how many tokens a reply spent thinking before its answer, or None if it lacks either."""
    closing = form.thought.closing.strip() if form.thought else None
    said = form.decode(reply.ids[:-1] if reply.stopped else reply.ids)
    if not (closing and said.partition(closing)[2].strip()):
        return None
    return len(form.encode(said.partition(closing)[0]))


def side_by_side(prompt: str, expected: Generated, found: Generated, form: ChatForm | None = None) -> Reply:
    float_thought, thought = (thinking_tokens(each, form) if form else None for each in (expected, found))
    # A reply that is merely longer than the limit has not lost its stop token, so the float one must end well within.
    should_stop = expected.stopped and len(expected.ids) <= expected.limit // 2
    faults: dict[Fault, bool] = {
        "loop": _loops(found) and not _loops(expected),
        "empty": bool(expected.text) and not found.text,
        "no stop": should_stop and not found.stopped,
        "no answer": float_thought is not None and float_thought <= expected.limit // 2 and thought is None,
    }
    return Reply(
        prompt=prompt,
        float=expected.text,
        quantized=found.text,
        faults=[fault for fault, is_there in faults.items() if is_there],
        thinking_tokens=None if float_thought is None or thought is None else [float_thought, thought],
    )


def _loops(reply: Generated) -> bool:
    """True if a reply never stops, and its last tokens are mostly n-grams that it has written before."""
    runs = [tuple(reply.ids[place : place + _LOOP_RUN]) for place in range(len(reply.ids) - _LOOP_RUN + 1)]
    repeats = [run in runs[:place] for place, run in enumerate(runs)][-_LOOP_SPAN:]
    return not reply.stopped and sum(repeats) >= 0.8 * _LOOP_SPAN


def _stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    stated = model.generation_config.eos_token_id
    listed = stated if isinstance(stated, list) else [stated]
    return [token for token in dict.fromkeys([*listed, tokenizer.eos_token_id]) if token is not None]


def word_error(replies: Sequence[Reply]) -> float | None:
    """Returns the word error rate, ignoring case and punctuation, or None if the float model heard no words."""
    import jiwer

    tidy = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
    expected = tidy([reply.float for reply in replies])
    found = tidy([reply.quantized for reply in replies])
    return float(jiwer.wer(expected, found)) if any(expected) else None
