"""Shows where in the data two models differ: a histogram of the KL, and the passages with the highest KL."""

import math

import torch
from torch import Tensor

from qtool.evaluation.scores import Scores
from qtool.inputs.batches import Inputs
from qtool.schema.report import Bin, Choice, Passage

_BINS_IN_A_DECADE = 4
_LEAST_KL = 1e-6
_PASSAGES = 5
_CONTEXT_TOKENS = 40
_CONTINUATION_TOKENS = 12
_LEAST_CONTEXT_TOKENS = 16


def kl_histogram(kl: Tensor) -> list[Bin]:
    """Returns a log-scale histogram of the finite KL values. The first bin also holds all smaller ones."""
    places = kl[kl.isfinite()].clamp(min=_LEAST_KL).log10().mul(_BINS_IN_A_DECADE).floor().long()
    first = int(places.min()) if len(places) else 0
    return [
        Bin(low=10 ** (place / _BINS_IN_A_DECADE), high=10 ** ((place + 1) / _BINS_IN_A_DECADE), count=count)
        for place, count in enumerate(torch.bincount(places - first).tolist(), first)
    ]


def worst_passages(scores: Scores, inputs: Inputs) -> list[Passage]:
    """Returns the passages with the highest KL, at most one from each sample."""
    if inputs.decode is None:
        return []
    samples = [sample for batch in inputs.batches for sample in batch["input_ids"]]
    # A window starts in the middle of a text, and its first predictions rest on too little for a reader to follow.
    skipped = 0 if scores.choices is None else min(_LEAST_CONTEXT_TOKENS, min(map(len, scores.kl)) // 2)
    readable = [kl[skipped:] for kl in scores.kl]
    peaks = {index: float(kl.max()) for index, kl in enumerate(readable) if math.isfinite(kl.max())}
    passages = []
    for index in sorted(peaks, key=peaks.__getitem__, reverse=True)[:_PASSAGES]:
        ids = samples[index][: 2 * _CONTEXT_TOKENS]
        continuation = ""
        choices = []
        if scores.choices is not None:
            place = skipped + int(readable[index].argmax())
            ids = samples[index][: place + 1][-_CONTEXT_TOKENS:]
            continuation = inputs.decode(samples[index][place + 1 :][:_CONTINUATION_TOKENS].tolist())
            choices = [
                Choice(id=int(token), token=inputs.decode([int(token)]), probability=math.exp(log_probability))
                for log_probability, token in scores.choices[index][:, :, place].tolist()
            ]
        text = inputs.decode(ids.tolist())
        passages.append(Passage(text=text, continuation=continuation, kl=peaks[index], choices=choices))
    return passages
