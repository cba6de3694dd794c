"""Writes the BOS, EOS and stop tokens, and the chat template, as GGUF metadata."""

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
"""The tokens at which llama.cpp always ends a reply, whatever the file says."""
_FURTHER_STOP_KEYS = (Keys.Tokenizer.FIM_PAD_ID, Keys.Tokenizer.FIM_REP_ID, Keys.Tokenizer.FIM_SEP_ID)
"""Fill-in-the-middle token keys that can hold more stop tokens, since llama.cpp ends any reply at them."""
STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID, *_FURTHER_STOP_KEYS)


def add_special_tokens(
    writer: GGUFWriter, tokenizer: Any, folder: Path, size: int, *, is_bert: bool, any_wrapping: bool = False
) -> None:
    """Adds the special tokens and the chat template of the tokenizer in `folder`, of `size` tokens, to GGUF metadata.

    With `any_wrapping`, the tokenizer may put other tokens than BOS and EOS around a text. Those get no entry.
    """
    with tempfile.TemporaryDirectory() as saved:  # saved again, so that it is read as transformers loaded it
        tokenizer.save_pretrained(saved)
        special = SpecialVocab(saved, n_vocab=size, special_token_types=("bos", "eos", "unk", "pad", "sep", "mask"))
    if not special.chat_template and (folder / "chat_template.json").exists():  # a VLM's may be its processor's
        special.chat_template = SpecialVocab(folder, special_token_types=()).chat_template
    # What the tokenizer does to a text counts, and not what its files say.
    bare, wrapped = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    begins = wrapped[0] != bare[0]
    ends = wrapped[-1] != bare[-1]
    first = tokenizer.cls_token_id if is_bert else tokenizer.bos_token_id
    last = tokenizer.sep_token_id if is_bert else tokenizer.eos_token_id
    is_bos_and_eos = wrapped == [first] * begins + bare + [last] * ends
    if not (is_bos_and_eos or any_wrapping):
        raise refusal("it puts other tokens around a text than its BOS and EOS")
    special.add_special_token = {"bos": begins, "eos": ends} if is_bos_and_eos else {}
    special.special_token_ids |= {kind: token for kind, token in (("bos", first), ("eos", last)) if token is not None}
    eos = special.special_token_ids.get("eos")
    unmarked = [] if is_bert else [token for token in stop_tokens(folder) if 0 <= token < size and token != eos]
    texts = {token: str(tokenizer.convert_ids_to_tokens(token)) for token in unmarked}
    stops = sorted(texts, key=lambda token: texts[token] in STOPS_BY_NAME)  # those need no key, so they come last
    free_kinds = [kind for kind in ("eos", "eot", "eom") if kind not in special.special_token_ids]
    special.special_token_ids |= dict(zip(free_kinds, stops, strict=False))
    special.add_to_gguf(writer, quiet=True)
    further = [token for token in stops[len(free_kinds) :] if texts[token] not in STOPS_BY_NAME]
    if len(further) > len(_FURTHER_STOP_KEYS):
        lost = ", ".join(texts[token] for token in further[len(_FURTHER_STOP_KEYS) :])
        raise InputError(
            f"A GGUF file has no room to mark {lost} as a stop too, so replies would run past it. "
            "Take it out of eos_token_id in generation_config.json, or use --format auto."
        )
    for key, token in zip(_FURTHER_STOP_KEYS, further, strict=False):
        writer.add_uint32(key, token)
