"""The float model's predictions, which distillation moves the quantized one towards."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

_LIKELIEST = 256
_LEAST_REST = 1e-6


@dataclass(frozen=True)
class Teacher:
    """Computes and caches the float model's top-k predictions for each batch. All other tokens count as one."""

    skeleton: Skeleton
    weights: Weights
    batches: Sequence[Tensor]
    store: ActivationStore

    def predictions(self, batch: int) -> tuple[Tensor, Tensor]:
        """Returns the ids and the log-probabilities of the top-k tokens, as [tokens, k]."""
        if (key := f"predictions-{batch}") not in self.store:
            stream = Stream.start(self.skeleton, self.weights, [self.batches[batch]], ActivationStore())
            parts = stream.run_to_the_end("").logits()
            tops = [logits.float().log_softmax(-1).topk(min(_LIKELIEST, logits.shape[1])) for logits in parts]
            self.store.put(key, (torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])))
        return self.store.get(key, self.skeleton.model.device)


def summed_kl(predictions: tuple[Tensor, Tensor], tokens: slice, logits: Tensor) -> Tensor:
    """Returns the summed KL from the teacher's predictions to `logits`, which are those of `tokens`."""
    ids, expected = (part[tokens] for part in predictions)
    found = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    expected, found = (_with_the_rest(each.clamp(min=-1e4)) for each in (expected, found))
    return (expected.exp() * (expected - found)).sum()


def _with_the_rest(log_probabilities: Tensor) -> Tensor:
    rest = 1 - log_probabilities.exp().sum(1, keepdim=True)
    return torch.cat([log_probabilities, rest.clamp(min=_LEAST_REST).log()], 1)
