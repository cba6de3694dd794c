"""lm-evaluation-harness's wrapper for a transformers model, with a bound on the memory for logits."""

from collections.abc import Iterator
from typing import Any

from lm_eval.models.huggingface import HFLM
from torch import Tensor

from qtool.model.streaming.stream import LOGITS_AT_ONCE

_BATCH_SIZE = 8
_MOST_LOGITS = 4 * LOGITS_AT_ONCE


class BoundedHarness(HFLM):  # type: ignore[misc]
    """An lm-eval model wrapper that computes only the last positions' logits, since all of them take gigabytes."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer=tokenizer, batch_size=_BATCH_SIZE)
        self._vocabulary = model.config.get_text_config().vocab_size
        self._kept = 0

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        answers: dict[int, Any] = {}
        for batch in self._batches(requests):
            members = [requests[index] for index in batch]
            self._kept = self._positions_to_keep(members)
            answers |= dict(zip(batch, super()._loglikelihood_tokens(members, disable_tqdm=True), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _model_call(self, inps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Returns only the last positions' logits, which works since lm-eval counts positions from the end."""
        options = {"logits_to_keep": self._kept} if self.model._supports_logits_to_keep() else {}
        return self.model(inps, use_cache=False, **options).logits[:, -self._kept :]

    def _batches(self, requests: list[Any]) -> Iterator[list[int]]:
        """Yields batches of request indices whose answers lie near the end of the longest."""
        # Requests that differ only in their last token share a row.
        rows = [tuple(context + answer[:-1]) for _, context, answer in requests]
        batch: list[int] = []
        for index in sorted(range(len(requests)), key=lambda index: (-len(rows[index]), rows[index])):
            grown = [*batch, index]
            count = len({rows[each] for each in grown})
            logits = count * self._positions_to_keep([requests[each] for each in grown]) * self._vocabulary
            if batch and (count > _BATCH_SIZE or logits > _MOST_LOGITS):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _positions_to_keep(self, requests: list[Any]) -> int:
        lengths = [min(len(context) + len(answer) - 1, self.max_length) for _, context, answer in requests]
        starts = [length - len(answer) for length, (*_, answer) in zip(lengths, requests, strict=True)]
        return max(lengths) - min(starts)
