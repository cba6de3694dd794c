"""Writes a tokenizer as GGUF metadata, and refuses one that llama.cpp would not reproduce."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from qtool.common.errors import InputError, abridged
from qtool.storage.checkpoint import read_json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SIGNS = r"| ?[^\s\p{L}\p{N}]+"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_SPLIT = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES
QWEN2_SPLIT = _WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES
TEKKEN_SPLIT = _CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES
QWEN35_SPLIT = QWEN2_SPLIT.replace(r"]?\p{L}+", r"]?[\p{L}\p{M}]+").replace(r"\s\p{L}\p{N}]", r"\s\p{L}\p{M}\p{N}]")
GPT4O_SPLIT = (
    _CASED_WORDS.replace("|", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|") + r"\p{N}{1,3}" + _SIGNS + r"[\r\n/]*" + _SPACES
)
DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + _SPACES,
)
PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((LLAMA3_SPLIT,), True): "llama-bpe",
    ((LLAMA3_SPLIT,), False): "smaug-bpe",
    ((QWEN2_SPLIT,), False): "qwen2",
    ((QWEN35_SPLIT,), False): "qwen35",
    ((TEKKEN_SPLIT,), True): "tekken",
    ((GPT4O_SPLIT,), False): "gpt-4o",
    ((GPT4O_SPLIT,), True): "gpt-4o",
    (DEEPSEEK_SPLITS, False): "deepseek-v3",
}
"""Maps a tokenizer's split patterns and its `ignore_merges` flag to llama.cpp's name for that pre-tokenizer."""
SPACE_MARK = "\u2581"
_GEMMA4_MARKERS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
}


def add_vocabulary(writer: GGUFWriter, tokenizer: Any, folder: Path, size: int) -> list[str]:
    """Adds the vocabulary of the tokenizer in `folder` to GGUF metadata, padded to `size` tokens. Returns warnings."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal("it has no tokenizer.json")
    loaded = json.loads(tokenizer.backend_tokenizer.to_str())
    model = loaded["model"]
    ids = tokenizer.get_vocab()
    if model["type"] != "WordPiece" and not model.get("merges"):
        raise refusal("it is neither WordPiece nor a BPE with merges")
    if len(model["vocab"]) > size:
        raise refusal(f"it has {len(model['vocab'])} tokens, and the model has {size} embeddings")
    known = {index: token for token, index in ids.items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
    for added in (added for added in loaded["added_tokens"] if added["id"] < size):
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if model["type"] == "WordPiece":
        _add_wordpiece(writer, loaded, tokens, types)
        cautions = []
    elif model["byte_fallback"] and writer.arch == "gemma4":
        cautions = _add_gemma4(writer, tokenizer, loaded, tokens, types)
    elif model["byte_fallback"]:
        cautions = _add_sentencepiece(writer, tokenizer, loaded, tokens, types)
    else:
        file = folder / "tokenizer.json"  # transformers may have dropped one of its steps
        cautions = _add_byte_level(writer, loaded, read_json(file) if file.exists() else loaded)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if stripping := [added["content"] for added in loaded["added_tokens"] if added["lstrip"] or added["rstrip"]]:
        cautions.append(f"This tokenizer drops the spaces beside {abridged(stripping)}, and llama.cpp may keep them.")
    return cautions


def _add_byte_level(writer: GGUFWriter, loaded: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    normalizers = [step["type"] for step in _steps(loaded["normalizer"], "normalizers")]
    splitter, as_loaded = (_pre_tokenizer_name(each.get("pre_tokenizer"), loaded["model"]) for each in (stored, loaded))
    if not splitter or set(normalizers) - {"NFC"}:
        raise refusal("its normalizer or pre-tokenizer matches none of llama.cpp's that qtool knows")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_merges([" ".join(pair) for pair in loaded["model"]["merges"]])
    cautions = ["llama.cpp does not normalise text to NFC, as this tokenizer does."] if normalizers else []
    if as_loaded != splitter:
        cautions.append("llama.cpp will split text as tokenizer.json says. transformers differs in rare cases.")
    return cautions


def _pre_tokenizer_name(pre_tokenizer: dict[str, Any] | None, model: dict[str, Any]) -> str | None:
    splits = []
    steps = _steps(pre_tokenizer, "pretokenizers")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += ["gpt-2"] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": how, "invert": inverted} if (
                how == "Isolated" or (how == "Removed" and inverted)  # the known patterns leave nothing unmatched
            ):
                splits.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                return None
    in_bytes = any(step["type"] == "ByteLevel" for step in steps)
    return PRE_TOKENIZERS.get((tuple(splits), model["ignore_merges"])) if in_bytes else None


def _add_sentencepiece(
    writer: GGUFWriter, tokenizer: Any, loaded: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> list[str]:
    """Adds a SentencePiece BPE. llama.cpp merges by score, so a token scores minus the rank of its first merge."""
    steps = [*_steps(loaded["normalizer"], "normalizers"), *_steps(loaded["pre_tokenizer"], "pretokenizers")]
    if not steps or not all(map(_only_marks_spaces, steps)):
        raise refusal("its normalizer or pre-tokenizer differs from llama.cpp's for SentencePiece")
    merges = loaded["model"]["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif index == tokenizer.unk_token_id:
            types[index] = TokenType.UNKNOWN
        elif types[index] == TokenType.USER_DEFINED and SPACE_MARK in token:  # or its marks would print as they are
            types[index] = TokenType.NORMAL
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    adds_a_space = tokenizer.tokenize("a")[0].startswith(SPACE_MARK)
    writer.add_add_space_prefix(adds_a_space)
    control = next((added["content"] for added in loaded["added_tokens"] if added["special"]), "")
    after_control = tokenizer.tokenize(f"{control}a")[-1 - len(tokenizer.tokenize("a")) :]
    if adds_a_space and not any(token.startswith(SPACE_MARK) for token in after_control):
        return [
            "llama.cpp puts a space before the text that follows a control token, and this tokenizer does not "
            "(legacy=False). The ids of the first word after each such token, as in a chat, differ."
        ]
    return []


def _add_gemma4(
    writer: GGUFWriter, tokenizer: Any, loaded: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> list[str]:
    """Adds Gemma 4's tokenizer with its merges. Tool-call and thinking markers stay printable, for llama-server."""
    cautions = _add_sentencepiece(writer, tokenizer, loaded, tokens, types)
    merged = map("".join, loaded["model"]["merges"])
    crosses_lines = any("\n" in token and token.strip("\n") for token in merged)  # it merges each line apart
    if not (crosses_lines or writer.kv_data[0]["tokenizer.ggml.add_space_prefix"].value):
        del writer.kv_data[0]["tokenizer.ggml.model"], writer.kv_data[0]["tokenizer.ggml.pre"]
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in loaded["model"]["merges"]])
    for index in (index for index, token in enumerate(tokens) if token in _GEMMA4_MARKERS):
        types[index] = TokenType.USER_DEFINED
    return cautions


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    marks = SPACE_MARK in (step.get("replacement"), step.get("content"), step.get("prepend"))
    splits_at_spaces = step["type"] == "Split" and step["pattern"] == {"String": " "}  # Gemma's, once none is left
    return splits_at_spaces or (marks and not step.get("split"))


def _add_wordpiece(writer: GGUFWriter, loaded: dict[str, Any], tokens: list[str], types: list[TokenType]) -> None:
    """Adds a WordPiece tokenizer, respelled: llama.cpp marks the start of a word, and WordPiece a continuation."""
    normalizer = loaded["normalizer"] or {}
    prefix = loaded["model"]["continuing_subword_prefix"]
    if normalizer.get("type") != "BertNormalizer" or (loaded["pre_tokenizer"] or {}).get("type") != "BertPreTokenizer":
        raise refusal("its normalizer or pre-tokenizer differs from llama.cpp's for WordPiece")
    for index, token in enumerate(tokens):
        if types[index] == TokenType.NORMAL:
            tokens[index] = token.removeprefix(prefix) if token.startswith(prefix) else SPACE_MARK + token
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    # Only the newest builds read a key that turns this off, and the others would pass over it.
    if not normalizer["lowercase"] or normalizer["strip_accents"] is False:
        raise refusal("it keeps the case or the accents of text, and llama.cpp takes both away")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return stage.get(key, [stage]) if stage else []


def refusal(cause: str) -> InputError:
    return InputError(f"GGUF cannot hold this model's tokenizer: {cause}. Use --format auto.")
