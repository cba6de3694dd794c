"""How far two streams' final outputs are apart, by the measure that suits the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.common.progress import tracked
from qtool.model.block import float_leaves
from qtool.model.stream import Stream, micro_batches

LOGITS_AT_ONCE = 1 << 23
_SIMILARITY_SCALE = 20
"""What sentence-transformers multiplies cosines by, to train on them as logits."""


@dataclass(frozen=True)
class Scores:
    measure: str
    kl: list[Tensor]
    """For each sample, that of each of its predictions."""
    agrees: Tensor
    losses: tuple[Tensor, Tensor] | None = None
    """The float model's and the quantized one's, where the right answers are known."""
    cosines: Tensor | None = None
    choices: Tensor | None = None
    """Each model's likeliest next token: [model, its log-probability or its id, window, place]."""


def token_kl(p: Tensor, q: Tensor) -> Tensor:
    """From log-probabilities [tokens, vocabulary]; `q` is used up."""
    # A token that both models rule out has -inf on both sides, and adds nothing.
    return q.neg_().add_(p).masked_fill_(p.isneginf(), 0).mul_(p.exp()).sum(-1)


def next_token_scores(float_stream: Stream, quantized_stream: Stream, windows: Tensor, vocabulary: int) -> Scores:
    at_once = max(1, LOGITS_AT_ONCE // vocabulary)
    targets = windows.roll(-1, 1).flatten().to(float_stream.device)
    chunks = range(sum(math.ceil(batch.numel() / at_once) for batch in micro_batches(windows)))
    scores, start = torch.empty(7, len(targets)), 0
    for _, *logits in zip(
        tracked("Scoring", chunks), float_stream.logits(at_once), quantized_stream.logits(at_once), strict=True
    ):
        p, q = (part.float().log_softmax(-1) for part in logits)
        target = targets[start : start + len(p), None]
        choices = [part.float() for side in (p, q) for part in side.max(-1)]
        losses = [-side.gather(1, target)[:, 0] for side in (p, q)]
        scores[:, start : start + len(p)] = torch.stack([token_kl(p, q), *losses, *choices])
        start += len(p)
    scored = scores.double().view(-1, *windows.shape)[..., :-1]
    (kl, float_loss, loss), chosen = scored[:3], scored[3:].unflatten(0, (2, 2))
    _check_float_model(float_loss)
    return Scores("next token", list(kl), chosen[0, 1] == chosen[1, 1], (float_loss, loss), choices=chosen)


def output_scores(float_stream: Stream, quantized_stream: Stream, pooling: str) -> Scores:
    """By its logits where a model has some, and otherwise by its embeddings."""
    kl: list[Tensor] = []
    agrees, embeddings = [], []
    for batch in tracked("Scoring", float_stream.batches):
        outputs = float_stream.final_output(batch), quantized_stream.final_output(batch)
        if name := next((key for key in outputs[0] if key.endswith("logits")), None):
            _check_float_model(outputs[0][name].clamp(min=0))
            p, q = (_log_probabilities(output[name]) for output in outputs)
            agrees.append((p.argmax(-1) == q.argmax(-1)).flatten().cpu())
            kl += token_kl(p, q).reshape(len(p), -1).cpu().double()
        else:
            embeddings.append(torch.stack([_pooled(output, pooling) for output in outputs]).cpu())
    return _embedding_scores(torch.cat(embeddings, 1)) if embeddings else Scores("logits", kl, torch.cat(agrees))


def _log_probabilities(logits: Tensor) -> Tensor:
    """A single score, as a reranker gives, is the log-odds of yes."""
    logits = logits.float() if logits.dim() > 1 else logits.float()[:, None]
    return torch.nn.functional.pad(logits, (0, int(logits.shape[-1] == 1))).log_softmax(-1)


def _pooled(output: Mapping[str, Any], pooling: str) -> Tensor:
    hidden = float_leaves(output.get("last_hidden_state", output))[0].float()
    if hidden.dim() != 3:
        return hidden.flatten(1)
    return hidden.mean(1) if pooling == "mean" else hidden[:, 0 if pooling == "first" else -1]


def _embedding_scores(embeddings: Tensor) -> Scores:
    """The KL and the agreement are those of a search: each sample ranks the others."""
    _check_float_model(embeddings[0])
    unit = torch.nn.functional.normalize(embeddings.double(), dim=-1)
    if unit.shape[1] < 3:
        raise InputError(f"An embedder is evaluated by ranking samples, and {unit.shape[1]} are too few. Give more.")
    similarities = (unit @ unit.mT).mul_(_SIMILARITY_SCALE)
    similarities.diagonal(dim1=1, dim2=2).fill_(-math.inf)
    p, q = similarities.log_softmax(-1)
    agrees = p.argmax(-1) == q.argmax(-1)
    return Scores("embeddings", list(token_kl(p, q)[:, None]), agrees, cosines=unit.prod(0).sum(-1))


def _check_float_model(values: Tensor) -> None:
    if not values.isfinite().all():
        raise InputError("The float model's own outputs hold NaN or infinity in the evaluation. Check the source.")
