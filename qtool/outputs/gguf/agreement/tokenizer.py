"""Compares a GGUF file's tokenizer, stop tokens and chat template with a float model's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFWriter, TokenType

from qtool.common.errors import InputError, abridged
from qtool.model.structure.skeleton import Skeleton
from qtool.model.text_interface import stop_tokens
from qtool.model.tokenizer import load_tokenizer
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.special_tokens import STOP_KEYS, STOPS_BY_NAME, add_special_tokens
from qtool.outputs.gguf.vocabulary import PRE_TOKENIZERS, SPACE_MARK, add_vocabulary

_PREFIX = "tokenizer.ggml."
_TEMPLATE_PREFIX = "tokenizer.chat_template"
_BOS_EOS_KEYS = ("add_bos_token", "add_eos_token", "bos_token_id")


class TokenizerCheck:
    """Compares a GGUF file's tokenizer with that of a float model, whose files are in `folder`."""

    def __init__(self, file: GgufModel, skeleton: Skeleton, folder: Path) -> None:
        self._file = file
        self._folder = folder
        self._rows = skeleton.vocabulary
        self.tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
        self._tokens: list[str] = self._stated("tokens") or []
        self._types: list[int] = self._stated("token_type") or [TokenType.NORMAL] * len(self._tokens)
        self.cautions: list[str] = []
        self.own_vocabulary = self._own_vocabulary()
        """The GGUF vocabulary entries that qtool would write. Empty for a tokenizer that it cannot write."""

    def faults(self) -> list[str]:
        """Lists the ways in which llama.cpp would tokenize a text, or end a reply, unlike the float model."""
        return self.vocabulary_faults() or [*self._splitting_faults(), *self._special_token_faults()]

    def vocabulary_faults(self) -> list[str]:
        embedding = self._file.tensors.get("token_embd.weight")
        if embedding and not len(self._tokens) == len(self._types) == embedding.shape[0]:
            return [f"it has {len(self._tokens)} tokens for {embedding.shape[0]} embeddings"]
        ids = self.tokenizer.get_vocab()
        own = {index: token for token, index in ids.items() if index < self._rows}
        added = set(self.tokenizer.get_added_vocab())
        lacking = [token for index, token in sorted(own.items()) if not self._holds(index, token, token in added)]
        if lacking:
            return [f"it lacks {abridged(map(repr, lacking))}, or has other ids for them"]
        others = (t for i, t in enumerate(self._tokens) if i not in own and self._types[i] != TokenType.UNUSED)
        if further := [token for token in others if token not in ids and not token.startswith("[PAD")]:
            return [f"it has {abridged(map(repr, further))}, which the float model's tokenizer lacks"]
        return [] if self.own_vocabulary else self._merging_faults()

    def stop_faults(self) -> list[str]:
        marked = {self._file.value(key) for key in STOP_KEYS}
        stops = (token for token in stop_tokens(self._folder) if 0 <= token < len(self._tokens))
        unmarked = (self._tokens[token] for token in stops if token not in marked)
        passed = [text for text in unmarked if text not in STOPS_BY_NAME and self._stated("model") != "bert"]
        return [f"it does not stop at {abridged(map(repr, passed))}"] if passed else []

    def own_special_tokens(self) -> dict[str, GGUFValue]:
        """Returns the float model's chat template, stop tokens and other special tokens as GGUF entries."""
        writer = GGUFWriter(None, "")
        is_bert = self._stated("model") == "bert"
        add_special_tokens(writer, self.tokenizer, self._folder, len(self._tokens), is_bert=is_bert, any_wrapping=True)
        return {key: value for key, value in writer.kv_data[0].items() if key.startswith("tokenizer.")}

    def is_replaced(self, key: str) -> bool:
        """True if a template's metadata entry is dropped even when the float model has none to replace it."""
        of_the_vocabulary = key.removeprefix(_PREFIX) in ("pre", "merges", "scores", "add_space_prefix")
        is_a_chat_template = key.startswith(_TEMPLATE_PREFIX) and not self._is_a_reranker
        return key in STOP_KEYS or is_a_chat_template or (of_the_vocabulary and bool(self.own_vocabulary))

    @property
    def _is_a_reranker(self) -> bool:
        """True if the file has a rerank prompt, which the converter adds even if the model's folder has none."""
        return f"{_TEMPLATE_PREFIX}.rerank" in self._file.fields

    def _stated(self, key: str) -> Any:
        return self._file.value(_PREFIX + key)

    def _own_vocabulary(self) -> dict[str, GGUFValue]:
        writer = GGUFWriter(None, self._file.architecture)
        with suppress(InputError):
            self.cautions = add_vocabulary(writer, self.tokenizer, self._folder, len(self._tokens))
            return {key: value for key, value in writer.kv_data[0].items() if key.startswith(_PREFIX)}
        return {}

    def _holds(self, index: int, token: str | bytes, is_added: bool) -> bool:
        """True if the file has this token at this id, allowing for respelled space marks and stripped added tokens."""
        if index >= len(self._tokens):
            return False
        found = self._tokens[index]
        if not isinstance(token, str) or found == token:  # tiktoken's tokens are bytes, which converters re-encode
            return True
        if self._stated("model") == "bert":
            return found == (token.removeprefix("##") if token.startswith("##") else SPACE_MARK + token)
        spellings = [each.replace(SPACE_MARK, " ") for each in (found, token)]
        return len({each.strip() if is_added else each for each in spellings}) == 1

    def _merging_faults(self) -> list[str]:
        """Compares BPE's merges or Unigram's scores, which decide how a word is split."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return []
        model = json.loads(self.tokenizer.backend_tokenizer.to_str())["model"]
        merges = self._stated("merges")
        if self._stated("model") == "gpt2" and model.get("merges"):
            expected = [" ".join(part.replace(" ", "\u0120") for part in pair) for pair in model["merges"]]
            return [] if merges == expected else ["its merges are not the float model's"]
        scores = self._stated("scores")
        if scores and model["type"] == "Unigram":
            triples = zip(scores, model["vocab"], self._types, strict=False)
            if any(abs(found - own) > 1e-3 for found, (_, own), kind in triples if kind == TokenType.NORMAL):
                return ["its tokens' scores are not the float model's"]
        return []

    def _splitting_faults(self) -> list[str]:
        """Lists differences in the merges and the pre-tokenizer. Names have aliases, so only known ones can differ."""
        own = entry.value if (entry := self.own_vocabulary.get(f"{_PREFIX}pre")) else None
        stated = self._stated("pre")
        patterns = {name: steps for (steps, _), name in PRE_TOKENIZERS.items()} | {"default": ()}
        faults = self._merging_faults() if self.own_vocabulary else []
        if own in patterns and stated in patterns and patterns[own] != patterns[stated]:
            faults.append(f"it splits text as '{stated}', and the float model as '{own}'")
        return faults

    def _special_token_faults(self) -> list[str]:
        own = {key: entry.value for key, entry in self.own_special_tokens().items()}
        faults = []
        for key in _BOS_EOS_KEYS:
            stated = self._stated(key)
            is_used = key != "bos_token_id" or own.get(f"{_PREFIX}add_bos_token")
            if is_used and stated is not None and stated != own.get(_PREFIX + key, stated):
                faults.append(f"{_PREFIX}{key} is {stated}, and the float model has {own[_PREFIX + key]}")
        faults += self.stop_faults()
        chat_template = own.get(_TEMPLATE_PREFIX)
        if chat_template and chat_template != self._file.value(_TEMPLATE_PREFIX) and not self._is_a_reranker:
            faults.append("its chat template is not the float model's")
        return faults
