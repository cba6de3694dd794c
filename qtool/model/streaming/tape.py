"""Backpropagates through a whole language model with one block in memory, as gradient checkpointing does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qtool.common.devices import repeatable_gradients
from qtool.common.errors import first_line, is_out_of_memory
from qtool.model.block import Block, Call, float_leaves
from qtool.model.intercept import run_until
from qtool.model.streaming.stream import Stream

Objective = Callable[[int, slice, Tensor], Tensor]
"""A function that returns the loss of some tokens of a batch, from their logits."""


class NoGradient(Exception):
    """Raised if a model's code cannot be differentiated. The steps that need gradients are then skipped."""


class Tape(Stream):
    """A stream that keeps every block's output, so that it can backpropagate after it has passed all the blocks."""

    def back_from_logits(self, objective: Objective, watched: Mapping[str, Tensor], head: Block) -> None:
        """Backpropagates from the logits to the last block's output. `watched` tensors replace those of `head`."""
        for batch in self.batches:
            with self._differentiated_call(batch, self._outer.with_tensors(watched), self._head) as call:
                hidden = call.args[0].flatten(0, -2)
                gradients = []
                for start in range(0, len(hidden), self.tokens_at_once):
                    tokens = slice(start, start + self.tokens_at_once)
                    part = hidden[tokens].detach().requires_grad_()
                    loss = objective(batch, tokens, self._logits_of(batch, part, head).float())
                    gradients += torch.autograd.grad(loss, part)
                hidden.backward(torch.cat(gradients))

    def back_through(self, run: Callable[[Call], Any]) -> None:
        """Backpropagates through one more block, from the end. `run` runs that block."""
        left = self.finished - 1
        self._store.put("position", (left, len(self.batches)))
        for batch in self.batches:
            self._store.drop(f"after-{left + 1}-{batch}")
            gradients = self._store.get(f"gradients-{batch}", self.device)
            with self._differentiated_call(batch, self._outer, self._blocks[left]) as call:
                outputs = float_leaves(self._worth_keeping(run(call))) + float_leaves(call.shared)
                used = [place for place, gradient in enumerate(gradients) if gradient is not None]
                torch.autograd.backward([outputs[place] for place in used], [gradients[place] for place in used])

    def _forget(self, finished: int) -> None:
        pass

    @contextmanager
    def _differentiated_call(self, batch: int, outer: Block, target: Any) -> Iterator[Call]:
        """Yields a call's arguments with autograd on, then stores the gradients at them and at what blocks share."""
        latest = self.output(batch) if self.finished else None
        leaves = [leaf.requires_grad_() for leaf in float_leaves(latest)]
        try:
            with repeatable_gradients(), torch.enable_grad():
                with self._bypassed(batch, tree_map_only(Tensor, Tensor.clone, latest)) as inputs:
                    call = self._with_shared(run_until(outer, inputs, target), batch)
                if not leaves and (given := float_leaves((call.args, call.kwargs))):
                    given[0].requires_grad_()  # the first block, too, must have a gradient to give
                leaves += [leaf.requires_grad_() for leaf in float_leaves(call.shared)]
                yield call
        except RuntimeError as error:  # the same pass has run without gradients, so autograd is to blame
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            raise NoGradient(first_line(error)) from error
        self._store.put(f"gradients-{batch}", [leaf.grad for leaf in leaves])
