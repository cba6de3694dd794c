"""How far a block's output, on the quantized stream, is from the float model's."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from qtool.methods.cholesky import factorize
from qtool.methods.fisher.guide import tempered
from qtool.methods.statistics.sums import first_held_out_row
from qtool.methods.statistics.token_weights import weights_by_size, with_first_tokens
from qtool.methods.statistics.two_streams import TwoStreams
from qtool.model.block import Block, float_leaves
from qtool.model.streaming.gradients import differentiating
from qtool.model.trace import first_argument
from qtool.numeric.products import cross

_DAMPING = 0.25


class BlockLoss:
    def __init__(self, streams: TwoStreams) -> None:
        self._streams, self._flow, self._guide = streams, streams.quantized, streams.guide
        # The guide's gradients at the output of this layer are those at the block's.
        self._last_writer = next(reversed(streams.record.wiring.writers), "")
        self._first_weight = self._guide.first_token_weight([self._last_writer]) if self._guide else None
        self.is_guided = self._guide is not None
        count = len(self._flow.batches)
        self._fitted_batches = [batch for batch in self._flow.batches if first_held_out_row(batch, count, 4) > 0]
        self._held_out_batches = [batch for batch in self._flow.batches if first_held_out_row(batch, count, 4) < 4]

    def batches(self) -> Iterator[int]:
        """Those to fit on, shuffled, without end."""
        generator = torch.Generator().manual_seed(self._streams.record.calibration.seed)
        while True:
            order = torch.randperm(len(self._fitted_batches), generator=generator)
            yield from (self._fitted_batches[index] for index in order)

    def backward(self, block: Block, batch: int, parameters: Sequence[Tensor]) -> None:
        """Gives the parameters that `block` was made from their gradients, summed over the job's processes."""
        with differentiating():
            self._split_errors(block, batch)[0].backward()
        if self._streams.team.size == 1:
            return
        for parameter in parameters:
            if parameter.grad is None:  # of an expert that only another process's tokens reach
                parameter.grad = torch.zeros_like(parameter)
            self._streams.team.add_up([parameter.grad])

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
        for found, expected in zip(outputs, self._streams.record.block_outputs[batch], strict=True):
            misses = torch.atleast_2d(found.float() - expected).flatten(0, -2)
            if isinstance(hidden, Tensor) and hidden.shape == expected.shape:
                misses = misses * with_first_tokens(weights_by_size(expected), self._first_weight, call, misses)
                misses = misses if self._metric is None else misses @ self._metric
            errors = misses.square().sum(1)
            split = first_held_out_row(batch, len(self._flow.batches), len(errors))
            total = total + torch.stack([errors[:split].sum(), errors[split:].sum()])
        return total

    @cached_property
    def _metric(self) -> Tensor | None:
        """M, such that |error M|² is what an error in the block's output costs the model's predictions."""
        gradients = self._guide.gradients(self._last_writer, self._streams.device) if self._guide else None
        if gradients is None:
            return None
        rows = tempered(gradients.float())
        factor = factorize(cross(rows, rows).div_(rows.square().mean(1).sum()), _DAMPING)
        return factor.lower[factor.inverse_order] if factor else None
