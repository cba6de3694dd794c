"""Records the predictions that qtool grades, for an engine's to be compared with."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from qtool.evaluation.engines.engine import TIMED_TOKENS, Probe
from qtool.inputs.builtin import CORPUS
from qtool.model.serving import InputRounding
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import PROBE_TOKENS, Stream
from qtool.model.streaming.streamable import streamable
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.input_formats import DynamicInt8
from qtool.numeric.sampling import evenly
from qtool.outputs.written import Written
from qtool.schema.report import GradedPredictions

_TOKENS = 320
_POSITIONS = 24
_KEPT_TOKENS = 8
_TEXTS = ("prose.txt", "code.txt", "languages.txt")
_PASSAGE_CHARACTERS = 240
_PASSAGES = 8
_ACTIVATION_BLOCKS = (256, 32)
"""The numbers of activations that share a scale when llama.cpp rounds them to 8 bits, for K types and for others."""
_ALLOWED_OVER_SIMULATED = 5
_LEAST_PROBABILITY = 1e-12


def make_probe(tokenizer: Any, vocabulary: int, longest: int | None) -> Probe:
    """Returns a probe of prose, code and other languages, of which the model reads at most `longest` tokens."""
    by_file = []
    for file in _TEXTS:
        text = (CORPUS / "evaluation" / file).read_text(encoding="utf-8")
        starts = evenly(range(0, len(text), _PASSAGE_CHARACTERS), _PASSAGES)
        by_file.append([text[start : start + _PASSAGE_CHARACTERS].strip() for start in starts])
    text = "\n\n".join(chain(*zip_longest(*by_file, fillvalue="")))
    length = max(2, min(_TOKENS, (longest or math.inf) - 2 * TIMED_TOKENS))
    positions = sorted({max(1, int(length) * (place + 1) // _POSITIONS) for place in range(_POSITIONS)})
    ordinary = [each for each in range(min(vocabulary, len(tokenizer))) if each not in tokenizer.added_tokens_decoder]
    spelled = zip(ordinary, tokenizer.batch_decode([[each] for each in ordinary]), strict=True)
    word_ids = [each for each, word in spelled if word.isascii() and word.strip().isalpha()]
    return Probe(text, tokenizer(text, verbose=False).input_ids, positions, word_ids)


def probe_digest(probe: Probe) -> str:
    return hashlib.sha256(repr((probe.ids, probe.positions)).encode()).hexdigest()[:16]


@torch.no_grad()
def graded_predictions(
    written: Written[Skeleton], probe: Probe, device: torch.device, logits_dtype: torch.dtype
) -> GradedPredictions:
    """Runs the written model on a probe, one block at a time.

    A second stream rounds the activations to 8 bits and leaves the cache float. Its distance from the first is the
    measure of what an engine's own rounding may do to this model, in which a router or an outlier can magnify it.
    """
    ids = torch.tensor([probe.ids[: probe.positions[-1]]])
    skeleton = streamable(written.outline, written.weights, {"input_ids": ids[:, :PROBE_TOKENS]}, device)
    skeleton = skeleton.runnable(device, torch.float32)
    noise = _activation_rounding(skeleton)
    exact = Stream.start(skeleton, written.weights, [ids], ActivationStore())
    noisy = Stream.start(replace(skeleton, serving=noise), written.weights, [ids], ActivationStore())
    for block in load_blocks(skeleton, written.weights, "Predicting for the engine check"):
        block = exact.prepared(block)
        exact.advance(block)
        noisy.advance(block.with_serving(noise))
        del block
    kept = _logits(exact, probe).log_softmax(-1).topk(_KEPT_TOKENS)
    found = GradedPredictions(
        probe=probe_digest(probe), ids=kept.indices.tolist(), log_probabilities=kept.values.tolist(), allowed_kl=0
    )
    simulated = _logits(noisy, probe).to(logits_dtype).float().log_softmax(-1).gather(1, kept.indices).tolist()
    listed = [dict(zip(*row, strict=True)) for row in zip(found.ids, simulated, strict=True)]
    found.allowed_kl = _ALLOWED_OVER_SIMULATED * fmean(divergences(found, listed))
    return found


def divergences(graded: GradedPredictions, predictions: list[dict[int, float]]) -> list[float]:
    """Returns the KL at each position, over the graded model's likeliest tokens and all others as one."""
    return [_kl(*each) for each in zip(graded.ids, graded.log_probabilities, predictions, strict=True)]


def _kl(ids: list[int], expected: list[float], listed: Mapping[int, float]) -> float:
    unlisted = min(listed.values(), default=-math.inf)
    logs = torch.tensor([expected, [listed.get(each, unlisted) for each in ids]], dtype=torch.float64)
    kept = logs.exp().nan_to_num(0)
    both = torch.cat([kept, 1 - kept.sum(1, keepdim=True)], 1).clamp(min=_LEAST_PROBABILITY)
    # The rest of a near-certain prediction is lost in fp32, and may be negative.
    both[:, -1].clamp_(min=torch.finfo(torch.float32).eps)
    both /= both.sum(1, keepdim=True)
    return max(0.0, float((both[0] * (both[0] / both[1]).log()).sum()))


def _logits(stream: Stream, probe: Probe) -> Tensor:
    return torch.cat(list(stream.logits(places={0: [position - 1 for position in probe.positions]}))).float().cpu()


def _activation_rounding(skeleton: Skeleton) -> dict[str, InputRounding]:
    rounding = {}
    for name, layer in skeleton.layers.items():
        block = next((size for size in _ACTIVATION_BLOCKS if layer.columns % size == 0), None)
        if layer.kind != "embedding":
            rounding[name] = InputRounding(DynamicInt8("int8-block", "int8 inputs in blocks", block))
    return rounding
