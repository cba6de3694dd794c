"""Scores the final outputs of a quantized model against the float model's: next tokens, logits or embeddings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.common.progress import tracked
from qtool.inputs.batches import Inputs
from qtool.model.block import Block, float_leaves
from qtool.model.pooling import SentencePooling
from qtool.model.streaming.stream import Stream

_LOGITS_IN_CACHE = 1 << 19
_NEIGHBOURS = 10
_SIMILARITY_SCALE = 20  # sentence-transformers multiplies cosines by this, to train on them as logits


@dataclass(frozen=True)
class Scores:
    measure: str
    kl: list[Tensor]
    """The KL of each prediction, in one tensor for each sample."""
    agrees: Tensor
    losses: tuple[Tensor, Tensor] | None = None
    """The cross-entropy losses of the float and the quantized model, if the right answers are known."""
    cosines: Tensor | None = None
    neighbour_overlap: float | None = None
    choices: list[Tensor] | None = None
    """Each model's most likely next token, for each sample as [model, log-probability or id, position]."""


def token_kl(p: Tensor, q: Tensor) -> Tensor:
    """Returns each token's KL of `q` from `p`, both log-probabilities [tokens, vocabulary]. Overwrites `q`."""
    # A token that both models rule out has -inf on both sides, and adds nothing.
    return q.neg_().add_(p).masked_fill_(p.isneginf(), 0).mul_(p.exp()).sum(-1)


def next_token_scores(float_stream: Stream, quantized_stream: Stream, heads: Sequence[Block], inputs: Inputs) -> Scores:
    at_once = float_stream.tokens_at_once
    samples = [sample for batch in inputs.batches for sample in batch["input_ids"]]
    targets = torch.cat([sample.roll(-1) for sample in samples]).to(float_stream.device)
    chunks = range(sum(math.ceil(batch["input_ids"].numel() / at_once) for batch in inputs.batches))
    windows = dict.fromkeys(range(len(inputs.batches)), slice(None))
    sides = (
        each.logits(at_once, windows, head) for each, head in zip((float_stream, quantized_stream), heads, strict=True)
    )
    both = zip(tracked("Scoring", chunks), *sides, strict=True)
    figures = torch.empty(7, len(targets))
    start = 0
    in_cache = max(torch.get_num_threads(), _LOGITS_IN_CACHE // float_stream.skeleton.vocabulary)
    rows = in_cache if targets.is_cpu else at_once
    for logits in (pair for _, one, other in both for pair in zip(one.split(rows), other.split(rows), strict=True)):
        p, q = (part.float().log_softmax(-1) for part in logits)
        target = targets[start : start + len(p), None]
        choices = [part.float() for side in (p, q) for part in side.max(-1)]
        losses = [-side.gather(1, target)[:, 0] for side in (p, q)]
        figures[:, start : start + len(p)] = torch.stack([token_kl(p, q), *losses, *choices]).cpu()
        start += len(p)
    by_sample = figures.double().split([len(sample) for sample in samples], 1)
    firsts = inputs.scored_from or [0] * len(samples)
    scored = [part[:, first:-1] for part, first in zip(by_sample, firsts, strict=True)]
    _, float_loss, loss, _, float_choice, _, choice = torch.cat(scored, 1)
    _check_float_model(float_loss)
    kl = [part[0] for part in scored]
    chosen = [part[3:].unflatten(0, (2, 2)) for part in scored]
    return Scores("next token", kl, float_choice == choice, (float_loss, loss), choices=chosen)


def output_scores(float_stream: Stream, quantized_stream: Stream, pooling: SentencePooling) -> Scores:
    """Scores a model that does not continue text: by its logits if it has any, and otherwise by its embeddings."""
    kl: list[Tensor] = []
    agrees = []
    embeddings = []
    for batch in tracked("Scoring", float_stream.batches):
        outputs = _final_output(float_stream, batch), _final_output(quantized_stream, batch)
        if name := next((key for key in outputs[0] if key.endswith("logits")), None):
            _check_float_model(outputs[0][name].clamp(min=0))
            p, q = (_log_probabilities(output[name]) for output in outputs)
            agrees.append((p.argmax(-1) == q.argmax(-1)).flatten().cpu())
            kl += token_kl(p, q).reshape(len(p), -1).cpu().double()
        else:
            states = (float_leaves(output.get("last_hidden_state", output))[0] for output in outputs)
            embeddings.append(torch.stack([pooling(each.float().cpu()) for each in states]))
    return _embedding_scores(torch.cat(embeddings, 1)) if embeddings else Scores("logits", kl, torch.cat(agrees))


def _final_output(stream: Stream, batch: int) -> Mapping[str, Any]:
    """Returns the model's output. For a language model used as an embedder, that is the input of its head."""
    return {"last_hidden_state": stream.call(batch).args[0]} if stream.has_head_apart else stream.final_output(batch)


def _log_probabilities(logits: Tensor) -> Tensor:
    """Returns the log-softmax of logits. A single score, as a reranker gives, is read as the log-odds of yes."""
    logits = logits.float() if logits.dim() > 1 else logits.float()[:, None]
    return torch.nn.functional.pad(logits, (0, int(logits.shape[-1] == 1))).log_softmax(-1)


def _embedding_scores(embeddings: Tensor) -> Scores:
    """Scores embeddings as a nearest-neighbour search, in which each sample ranks the others."""
    _check_float_model(embeddings[0])
    unit = torch.nn.functional.normalize(embeddings.double(), dim=-1)
    count = unit.shape[1]
    cosines = unit.prod(0).sum(-1)
    similarities = (unit @ unit.mT).mul_(_SIMILARITY_SCALE)
    overlap = None
    if count > 2:  # with fewer there is nothing to rank, and only the cosine tells
        similarities.diagonal(dim1=1, dim2=2).fill_(-math.inf)
        expected, found = similarities.topk(min(_NEIGHBOURS, math.ceil(count / 4))).indices
        overlap = float((expected[:, :, None] == found[:, None]).any(-1).double().mean())
    p, q = similarities.log_softmax(-1)
    agrees = p.argmax(-1) == q.argmax(-1)
    return Scores("embeddings", list(token_kl(p, q)[:, None]), agrees, cosines=cosines, neighbour_overlap=overlap)


def _check_float_model(values: Tensor) -> None:
    if not values.isfinite().all():
        raise InputError("The float model's own outputs hold NaN or infinity in the evaluation. Check the source.")
