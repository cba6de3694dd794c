"""How far a block's output, on the quantized stream, is from the float model's."""

import torch
from torch import Tensor

from qtool.methods.gptq import factorize
from qtool.methods.guide import tempered
from qtool.methods.holdout import first_held_out_row
from qtool.methods.two_streams import TwoStreams, token_shares, with_first_tokens
from qtool.model.block import Block, float_leaves
from qtool.model.trace import first_argument
from qtool.numeric.products import cross

_DAMPING = 0.25


class BlockLoss:
    def __init__(self, streams: TwoStreams, last_writer: str | None) -> None:
        """The guide's gradients at the output of `last_writer` are those at the block's."""
        guide, names = streams.guide, [last_writer] if last_writer else []
        self._first_share = guide.first_token_share(names) if guide else None
        self._metric = _metric(guide.gradients(last_writer, streams.device)) if guide and last_writer else None
        self._streams, self._flow = streams, streams.quantized
        count = len(self._flow.batches)
        self.fitted_batches = [batch for batch in self._flow.batches if first_held_out_row(batch, count, 4) > 0]
        self._held_out_batches = [batch for batch in self._flow.batches if first_held_out_row(batch, count, 4) < 4]

    def fitted(self, block: Block, batch: int) -> Tensor:
        return self._split_errors(block, batch)[0]

    @torch.no_grad()
    def held_out(self, block: Block) -> float:
        own = sum(float(self._split_errors(block, batch)[1]) for batch in self._held_out_batches)
        return sum(self._streams.team.from_all(own))

    def _split_errors(self, block: Block, batch: int) -> Tensor:
        """The squared error of the tokens to fit on, and of those held out."""
        call = self._flow.call(batch)
        hidden = first_argument(call.args, call.kwargs)
        outputs = float_leaves(self._flow.prepared(block).run(call))
        total = torch.zeros(2, device=self._streams.device)
        for found, expected in zip(outputs, self._streams.float_outputs(batch), strict=True):
            misses = torch.atleast_2d(found.float() - expected).flatten(0, -2)
            if isinstance(hidden, Tensor) and hidden.shape == expected.shape:
                misses = misses * with_first_tokens(token_shares(expected), self._first_share, call, misses)
                misses = misses if self._metric is None else misses @ self._metric
            errors = misses.square().sum(1)
            split = first_held_out_row(batch, len(self._flow.batches), len(errors))
            total = total + torch.stack([errors[:split].sum(), errors[split:].sum()])
        return total


def _metric(gradients: Tensor | None) -> Tensor | None:
    """M, such that |error M|² is what an error in the block's output costs the model's predictions."""
    if gradients is None:
        return None
    rows = tempered(gradients.float())
    factor = factorize(cross(rows, rows).div_(rows.square().mean(1).sum()), _DAMPING)
    return factor.lower[factor.places] if factor else None
