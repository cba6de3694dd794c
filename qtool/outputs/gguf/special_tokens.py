"""The tokens that frame a text or end a reply, and the chat template, as GGUF metadata."""

import tempfile
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, Keys, SpecialVocab

from qtool.common.errors import InputError
from qtool.model.text_interface import stop_tokens
from qtool.outputs.gguf.vocabulary import refusal

STOPS_BY_NAME = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
}
"""llama.cpp ends a reply at these, whatever a file says."""
_FURTHER_STOP_KEYS = (Keys.Tokenizer.FIM_PAD_ID, Keys.Tokenizer.FIM_REP_ID, Keys.Tokenizer.FIM_SEP_ID)
"""They are meant for filling in code, and llama.cpp ends any reply at them."""
STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID, *_FURTHER_STOP_KEYS)


def add_special_tokens(
    writer: GGUFWriter, tokenizer: Any, folder: Path, size: int, *, is_bert: bool, any_frame: bool = False
) -> None:
    """Adds the entries for the tokenizer in `folder`, which has `size` tokens.

    With `any_frame`, a tokenizer may put other tokens around a text than BOS and EOS. Those get no entry.
    """
    with tempfile.TemporaryDirectory() as saved:  # saved again, so that it is read as transformers loaded it
        tokenizer.save_pretrained(saved)
        special = SpecialVocab(saved, n_vocab=size, special_token_types=("bos", "eos", "unk", "pad", "sep", "mask"))
    special.chat_template = special.chat_template or _processor_template(folder)
    # What the tokenizer does to a text counts, and not what its files say.
    bare, framed = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    begins = framed[0] != bare[0]
    ends = framed[-1] != bare[-1]
    first, last = (
        (tokenizer.cls_token_id, tokenizer.sep_token_id)
        if is_bert
        else (tokenizer.bos_token_id, tokenizer.eos_token_id)
    )
    is_plain_frame = framed == [first] * begins + bare + [last] * ends
    if not (is_plain_frame or any_frame):
        raise refusal("it puts other tokens around a text than its BOS and EOS")
    special.add_special_token = {"bos": begins, "eos": ends} if is_plain_frame else {}
    special.special_token_ids |= {kind: token for kind, token in (("bos", first), ("eos", last)) if token is not None}
    stops = [] if is_bert else _unmarked_stops(special.special_token_ids, tokenizer, folder, size)
    free_kinds = [kind for kind in ("eos", "eot", "eom") if kind not in special.special_token_ids]
    special.special_token_ids |= dict(zip(free_kinds, stops, strict=False))
    special.add_to_gguf(writer, quiet=True)
    further = [token for token in stops[len(free_kinds) :] if _text(tokenizer, token) not in STOPS_BY_NAME]
    if len(further) > len(_FURTHER_STOP_KEYS):
        lost = ", ".join(_text(tokenizer, token) for token in further[len(_FURTHER_STOP_KEYS) :])
        raise InputError(
            f"A GGUF file has no room to mark {lost} as a stop too, so replies would run past it. "
            "Take it out of eos_token_id in generation_config.json, or use --format auto."
        )
    for key, token in zip(_FURTHER_STOP_KEYS, further, strict=False):
        writer.add_uint32(key, token)


def _unmarked_stops(ids: dict[str, int], tokenizer: Any, folder: Path, size: int) -> list[int]:
    """Those that llama.cpp knows by name come last."""
    stops = (token for token in stop_tokens(folder) if 0 <= token < size)
    unmarked = dict.fromkeys(token for token in stops if token != ids.get("eos"))
    return sorted(unmarked, key=lambda token: _text(tokenizer, token) in STOPS_BY_NAME)


def _text(tokenizer: Any, token: int) -> str:
    return str(tokenizer.convert_ids_to_tokens(token))


def _processor_template(folder: Path) -> Any:
    """A vision-language model may keep its only template with its processor."""
    return (
        SpecialVocab(folder, special_token_types=()).chat_template if (folder / "chat_template.json").exists() else None
    )
