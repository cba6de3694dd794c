"""The float model's predictions, which distillation moves the quantized one towards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import LOGITS_AT_ONCE, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

_LIKELIEST = 256
_LEAST_REST = 1e-6


class Teacher:
    """Each batch runs once. Its likeliest tokens are kept, and all the others count as one."""

    def __init__(self, skeleton: Skeleton, weights: Weights, batches: Sequence[Tensor], store: ActivationStore) -> None:
        self._skeleton = skeleton
        self._weights = weights
        self.batches = batches
        self._store = store

    def predictions(self, batch: int) -> tuple[Tensor, Tensor]:
        """The ids and the log-probabilities of the likeliest tokens, [tokens, likeliest]."""
        if (key := f"predictions-{batch}") not in self._store:
            stream = Stream.start(self._skeleton, self._weights, [self.batches[batch]], ActivationStore())
            stream.run_to_the_end("")
            parts = stream.logits(max(1, LOGITS_AT_ONCE // self._skeleton.vocabulary))
            tops = [logits.float().log_softmax(-1).topk(min(_LIKELIEST, logits.shape[1])) for logits in parts]
            self._store.put(key, (torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])))
        return self._store.get(key, self._skeleton.model.device)


def summed_kl(predictions: tuple[Tensor, Tensor], tokens: slice, logits: Tensor) -> Tensor:
    """From the teacher's predictions to these logits, which are those of `tokens`."""
    ids, expected = (part[tokens] for part in predictions)
    found = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    expected, found = (_with_the_rest(each.clamp(min=-1e4)) for each in (expected, found))
    return (expected.exp() * (expected - found)).sum()


def _with_the_rest(log_probabilities: Tensor) -> Tensor:
    rest = 1 - log_probabilities.exp().sum(1, keepdim=True)
    return torch.cat([log_probabilities, rest.clamp(min=_LEAST_REST).log()], 1)
