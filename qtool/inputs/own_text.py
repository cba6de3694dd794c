"""Generates calibration text with the float model: plain text and chats in turn, each from a random first token."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from qtool.common.errors import InputError, QtoolError, first_line, raise_if_out_of_memory
from qtool.common.progress import report_progress
from qtool.inputs.prompts import left_padded, prompt_ids
from qtool.inputs.text import added_bos
from qtool.model.streaming.whole import model_for_generating
from qtool.model.structure.outline import Weights
from qtool.model.structure.sizes import Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import load_tokenizer
from qtool.numeric.products import FastProducts
from qtool.version import VERSION

_TEXT_TOKENS = 128
_QUESTION_TOKENS = 24
_FEWEST_TOKENS = 8
_MOST_AT_ONCE = 128
_CACHE_BYTES = 320 * 10**6
"""The least memory budget for the KV cache. A deep model generates fewer texts at once to stay within it."""


class CannotWrite(InputError):
    """Raised when the float model cannot generate its own calibration text."""


@dataclass(frozen=True)
class Author:
    skeleton: Skeleton
    weights: Weights
    folder: Path
    identity: object
    """A value that identifies the model's weights, used in the cache key."""
    device: torch.device
    dtype: torch.dtype
    seed: int

    def windows(self, count: int, length: int) -> Tensor:
        """Returns generated text as [count, length] token ids, cached in Hugging Face's cache if that is writable."""
        tokenizer = load_tokenizer(self.folder, self.skeleton.model.config, trusted=self.skeleton.trusted)
        opening = added_bos(tokenizer)
        facts = VERSION, self.identity, tokenizer.chat_template, self.device.type, self.dtype, self.seed, count, length
        name = f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.safetensors"
        with suppress(OSError, SafetensorError):
            return load_file(_cache() / name)["ids"]
        ids = torch.tensor(self._tokens(tokenizer, count * (length - len(opening)))).view(count, -1)
        ids = torch.cat([ids.new_tensor(opening).expand(count, -1), ids], 1)
        with suppress(OSError, SafetensorError), FileLock(_cache() / "lock"):
            save_file({"ids": ids}, _cache() / "partial")
            (_cache() / "partial").replace(_cache() / name)
        return ids

    def _tokens(self, tokenizer: Any, wanted: int) -> list[int]:
        at_once = min(self._most_at_once(), math.ceil(wanted / _TEXT_TOKENS / 2))
        try:
            with (
                model_for_generating(self.skeleton, self.weights, self.folder, self.device, self.dtype) as model,
                torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            ):
                torch.manual_seed(self.seed)
                texts = _TextSampler(model, tokenizer, self.skeleton, wanted).texts(at_once)
                return list(itertools.islice(itertools.chain.from_iterable(texts), wanted))
        except (QtoolError, OSError):
            raise
        except Exception as error:  # each architecture's own code for generating
            raise_if_out_of_memory(error)
            raise CannotWrite(f"transformers cannot generate with this model ({first_line(error)[:160]}).") from error

    def _most_at_once(self) -> int:
        config = self.skeleton.model.config.get_text_config()
        sizes = Sizes.of(self.skeleton, self.dtype)
        heads, cached_heads = (getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
        share = cached_heads / heads if isinstance(heads, int) and isinstance(cached_heads, int) and heads else 1
        token_bytes = 2 * share * sizes.hidden_size * getattr(config, "num_hidden_layers", 1) * self.dtype.itemsize
        return max(1, min(_MOST_AT_ONCE, int(cache_bytes(sizes) / (token_bytes * (_TEXT_TOKENS + _QUESTION_TOKENS)))))


def cache_bytes(sizes: Sizes) -> int:
    """Returns the memory budget for the KV cache while generating. Rounding a large block takes more anyway."""
    return max(_CACHE_BYTES, 16 * sizes.block_weights)


class _TextSampler:
    def __init__(self, model: Any, tokenizer: Any, skeleton: Skeleton, wanted: int) -> None:
        self._wanted = wanted
        self._written = 0
        self._model = model
        self._tokenizer = tokenizer
        self._positions = skeleton.max_positions or math.inf
        stated = model.generation_config.eos_token_id
        listed = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self._stops = [token for token in dict.fromkeys(listed) if token is not None]
        model.generation_config = GenerationConfig()  # the model's own narrows its choices, and so the text
        # Vocabularies are in about the order of frequency, and frequencies follow Zipf's law.
        self._unigram = 1 / torch.arange(256.0, 256 + min(len(tokenizer), skeleton.vocabulary))
        self._unigram[[token for token in tokenizer.added_tokens_decoder if token < len(self._unigram)]] = 0

    def texts(self, at_once: int) -> Iterator[list[int]]:
        while True:
            for plain, chat in itertools.zip_longest(self._plain(at_once), self._chats(at_once)):
                yield from (plain or [], chat or [])

    def _plain(self, count: int) -> list[list[int]]:
        firsts = self._first_tokens(count)
        opening = added_bos(self._tokenizer)
        written = self._continued([[*opening, first] for first in firsts], _TEXT_TOKENS)
        return [[first, *rest, *self._stops[:1]] for first, rest in zip(firsts, written, strict=True)]

    def _chats(self, count: int) -> list[list[int]]:
        """Generates `count` chats as token ids. The model writes the user's message as well as the reply."""
        tokenizer = self._tokenizer
        marker = "\ue000"
        if not tokenizer.chat_template:
            return []
        before = tokenizer.decode(prompt_ids(tokenizer, marker)).partition(marker)[0]
        opening = tokenizer(before, add_special_tokens=False).input_ids
        firsts = self._first_tokens(count)
        if len(opening) + 2 * _QUESTION_TOKENS + _FEWEST_TOKENS > self._positions:
            return []
        written = self._continued([[*opening, first] for first in firsts], _QUESTION_TOKENS)
        questions = tokenizer.batch_decode([[first, *rest] for first, rest in zip(firsts, written, strict=True)])
        prompts = [prompt_ids(tokenizer, question.strip()) for question in questions]
        replies = self._continued(prompts, _TEXT_TOKENS - _QUESTION_TOKENS)
        return [[*prompt, *reply, *self._stops[:1]] for prompt, reply in zip(prompts, replies, strict=True)]

    def _first_tokens(self, count: int) -> list[int]:
        return torch.multinomial(self._unigram, count, replacement=True).tolist()

    @torch.no_grad()
    def _continued(self, prompts: list[list[int]], most: int) -> list[list[int]]:
        """Samples a continuation of each prompt from the full distribution, cut before the first stop token."""
        longest = max(map(len, prompts))
        if (room := int(min(most, self._positions - longest))) < 1:
            return [[] for _ in prompts]

        def count_tokens(ids: Tensor, scores: Tensor) -> Tensor:
            has_stopped = torch.isin(ids[:, longest:], ids.new_tensor(self._stops)).any(1)
            report_progress("Writing text", min(self._written, self._wanted), self._wanted)
            self._written += int((~has_stopped).sum())
            return scores

        with FastProducts():
            sequences = self._model.generate(
                **left_padded(prompts, self._model.device),
                logits_processor=LogitsProcessorList([count_tokens, _sample_one_token]),
                min_new_tokens=min(_FEWEST_TOKENS, room),
                max_new_tokens=room,
                eos_token_id=self._stops or None,
                pad_token_id=0,
            )
        rows = sequences[:, longest:].tolist()
        return [list(itertools.takewhile(lambda token: token not in self._stops, row)) for row in rows]


def _sample_one_token(ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor that samples one token and masks the rest, 20 times faster than `torch.multinomial`."""
    bounds = scores.softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(bounds, (1 - torch.rand_like(bounds[:, -1:])) * bounds[:, -1:])
    return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0)


def _cache() -> Path:
    return cached_assets_path("qtool", "own-text")
