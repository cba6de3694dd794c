"""How far a block's output, on the rounded stream, is from the float model's."""

import torch
from torch import Tensor

from qtool.methods.drift import TwoStreams, token_shares
from qtool.methods.holdout import first_held_row
from qtool.methods.work import Flow
from qtool.model.block import Block, float_leaves
from qtool.model.trace import first_argument


class BlockLoss:
    def __init__(self, streams: TwoStreams, rounded: Flow) -> None:
        self._streams, self._rounded = streams, rounded
        count = len(rounded.batches)
        self.fitted_batches = [batch for batch in rounded.batches if first_held_row(batch, count, 4) > 0]
        self._held_batches = [batch for batch in rounded.batches if first_held_row(batch, count, 4) < 4]

    def fitted(self, block: Block, batch: int) -> Tensor:
        return self._split_errors(block, batch)[0]

    @torch.no_grad()
    def held(self, block: Block) -> float:
        return sum(float(self._split_errors(block, batch)[1]) for batch in self._held_batches)

    def _split_errors(self, block: Block, batch: int) -> Tensor:
        """The squared error of the tokens to fit on, and of those held aside."""
        call = self._rounded.call(batch)
        hidden = first_argument(call.args, call.kwargs)
        outputs = float_leaves(self._rounded.prepared(block).run(call))
        total = torch.zeros(2, device=self._streams.device)
        for found, expected in zip(outputs, self._streams.exact_outputs(batch), strict=True):
            misses = torch.atleast_2d(found.float() - expected).flatten(0, -2)
            if isinstance(hidden, Tensor) and hidden.shape == expected.shape:
                misses = misses * token_shares(expected)
            errors = misses.square().sum(1)
            split = first_held_row(batch, len(self._rounded.batches), len(errors))
            total = total + torch.stack([errors[:split].sum(), errors[split:].sum()])
        return total
