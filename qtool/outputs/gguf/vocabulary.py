"""A tokenizer as GGUF metadata. One that llama.cpp would not reproduce is refused."""

import json
import re
import tempfile
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from qtool.common.errors import InputError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_SPLIT = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES
QWEN2_SPLIT = _WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES
TEKKEN_SPLIT = _CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES
_SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((LLAMA3_SPLIT,), True): "llama-bpe",
    ((LLAMA3_SPLIT,), False): "smaug-bpe",
    ((QWEN2_SPLIT,), False): "qwen2",
    ((TEKKEN_SPLIT,), True): "tekken",
}
"""llama.cpp's name for a way to split text, by the steps and by whether a word in the vocabulary skips the merges."""
_SPACE_MARK = "\u2581"


def add_vocabulary(writer: GGUFWriter, tokenizer: Any, stored: dict[str, Any] | None, size: int) -> list[str]:
    """`stored` is the source's tokenizer.json, of which transformers may have dropped a step. Returns cautions."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal("it has no tokenizer.json")
    loaded = json.loads(tokenizer.backend_tokenizer.to_str())
    model, ids = loaded["model"], tokenizer.get_vocab()
    if model["type"] != "BPE" or not model["merges"]:
        raise _refusal("it is not a BPE with merges")
    if len(model["vocab"]) > size:
        raise _refusal(f"it has {len(model['vocab'])} tokens, and the model has {size} embeddings")
    known = {index: token for token, index in ids.items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
    for added in (added for added in loaded["added_tokens"] if added["id"] < size):
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if model["byte_fallback"]:
        cautions = _add_sentencepiece(writer, tokenizer, loaded, tokens, types)
    else:
        cautions = _add_byte_level(writer, loaded, stored or loaded)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer, size)
    return cautions


def _add_byte_level(writer: GGUFWriter, loaded: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    normalizers = [step["type"] for step in _steps(loaded["normalizer"], "normalizers")]
    splitter, as_loaded = (_splitter(each.get("pre_tokenizer"), loaded["model"]) for each in (stored, loaded))
    if not splitter or set(normalizers) - {"NFC"}:
        raise _refusal("it prepares or splits text in a way that qtool cannot name to llama.cpp")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_merges([" ".join(pair) for pair in loaded["model"]["merges"]])
    cautions = ["llama.cpp does not normalise text to NFC, as this tokenizer does."] if normalizers else []
    if as_loaded != splitter:
        cautions.append("llama.cpp will split text as tokenizer.json says. transformers differs in rare cases.")
    return cautions


def _splitter(pre_tokenizer: dict[str, Any] | None, model: dict[str, Any]) -> str | None:
    splits, steps = [], _steps(pre_tokenizer, "pretokenizers")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += ["gpt-2"] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            case _:
                return None
    in_bytes = any(step["type"] == "ByteLevel" for step in steps)
    return _SPLITTERS.get((tuple(splits), model["ignore_merges"])) if in_bytes else None


def _add_sentencepiece(
    writer: GGUFWriter, tokenizer: Any, loaded: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> list[str]:
    """llama.cpp merges the pair whose result scores highest, so a token's score is its first merge's place."""
    steps = [*_steps(loaded["normalizer"], "normalizers"), *_steps(loaded["pre_tokenizer"], "pretokenizers")]
    if not steps or not all(map(_only_marks_spaces, steps)):
        raise _refusal("it prepares or splits text in a way that SentencePiece in llama.cpp does not")
    merges = loaded["model"]["merges"]
    places = {left + right: place for place, (left, right) in reversed(list(enumerate(merges)))}
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif index == tokenizer.unk_token_id:
            types[index] = TokenType.UNKNOWN
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(places.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE_MARK))
    return []


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    marks = _SPACE_MARK in (step.get("replacement"), step.get("content"), step.get("prepend"))
    return marks and not step.get("split")


def _add_special_tokens(writer: GGUFWriter, tokenizer: Any, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:  # saved again, so that it is read as transformers loaded it
        tokenizer.save_pretrained(folder)
        special = SpecialVocab(folder, n_vocab=size, special_token_types=("bos", "eos", "unk", "pad"))
    # What the tokenizer does to a text counts, and not what its files say.
    bare, framed = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    begins, ends = framed[0] != bare[0], framed[-1] != bare[-1]
    if framed != [tokenizer.bos_token_id] * begins + bare + [tokenizer.eos_token_id] * ends:
        raise _refusal("it puts other tokens around a text than its BOS and EOS")
    special.add_special_token = {"bos": begins, "eos": ends}
    special.add_to_gguf(writer, quiet=True)


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return stage.get(key, [stage]) if stage else []


def _refusal(cause: str) -> InputError:
    return InputError(f"GGUF cannot hold this model's tokenizer: {cause}. Use --format auto.")
