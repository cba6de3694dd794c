"""Caches submodule outputs, so that each layer runs only once although GPTQ reruns the block for each layer group."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from qtool.model.block import Block, Call, flat_output
from qtool.model.intercept import replaced_forwards, returning
from qtool.model.streaming.store import ActivationStore, PerBatch
from qtool.model.trace import BlockGraph, Tail, hooked

QUANTIZED = "quantized-"
"""The prefix of every store key that holds data of a quantized stream."""


@dataclass
class OutputReuse:
    """Skips finished parts of a block, such as its attention: first all but the last layer, and then the whole part."""

    _graph: BlockGraph
    _modules: Mapping[str, nn.Module]
    _probe: Call
    _device: torch.device
    _finished: list[str] = field(default_factory=list)
    _still_valid: set[str] | None = None

    def finish(self, block: Block, parts: list[str]) -> None:
        """Marks these parts as having their final weights, so that later runs may skip them."""
        parts = [part for part in parts if self._still_valid is None or part in self._still_valid]
        if parts != self._finished:
            self._finished = parts if self._can_bypass(block, parts) else []

    def keep_only(self, parts: Collection[str]) -> None:
        """Stops reusing all but these parts, since the weights that come after them will change again."""
        self._still_valid = set(parts) if self._still_valid is None else self._still_valid & set(parts)
        self._finished = [part for part in self._finished if part in self._still_valid]

    @contextmanager
    def running(
        self, store: ActivationStore, batch: int, up_to: Collection[str] = (), *, is_last: bool = False
    ) -> Iterator[None]:
        """Wraps one run of the block, to cache and replay outputs. `up_to` are layers whose inputs are final by now."""
        kept = (*self._finished, *self._graph.residual_projections)
        outputs = {name: quantized_outputs(store, name, self._device) for name in kept}
        known = [name for name in self._finished if batch in outputs[name]]
        forwards = {self._modules[name]: returning(outputs[name][batch]) for name in known}
        with ExitStack() as stack:
            for part, tail in self._graph.tails.items():
                tail_inputs = PerBatch(store, f"{QUANTIZED}before-{part}", self._device)
                if tail.layer in up_to:
                    hook = partial(_keep_inputs, tail_inputs, batch)
                    stack.enter_context(self._modules[tail.layer].register_forward_pre_hook(hook, with_kwargs=True))
                elif part in self._finished and part not in known and batch in tail_inputs:
                    forwards[self._modules[part]] = partial(self._from_tail, tail, tail_inputs, batch)
            stack.enter_context(replaced_forwards(forwards))
            if not is_last:
                keep = output_keeper(outputs, batch)
                stack.enter_context(hooked(self._modules, outputs.keys() - known, after=keep))
            yield

    def _from_tail(self, tail: Tail, inputs: PerBatch, batch: int, /, *ignored: Any, **also_ignored: Any) -> Any:
        args, kwargs = inputs[batch]
        output = self._modules[tail.layer](*args, **kwargs)
        return output if tail.nones is None else (output, *[None] * tail.nones)

    def _can_bypass(self, block: Block, parts: list[str]) -> bool:
        """True if skipping these parts leaves the output unchanged. It is tried, as a part may have side effects."""
        block = block.to(torch.float32)
        probe = self._probe.to(torch.float32)
        store = ActivationStore(self._device)
        self._finished = parts
        given = tree_leaves(probe.shared)
        with self.running(store, 0, [tail.layer for tail in self._graph.tails.values()], is_last=True):
            expected = flat_output(block.run(probe))
        if list(map(id, tree_leaves(probe.shared))) != list(map(id, given)):  # it leaves something for later blocks
            return False
        found = []
        try:
            for _ in range(2):  # from the parts' last layers, and then without the parts
                with self.running(store, 0):
                    found.append(flat_output(block.run(probe)))
        except (KeyError, IndexError, AttributeError, TypeError):  # state that a bypassed part did not leave
            return False
        return torch.equal(torch.cat(found), expected.repeat(2))


def quantized_outputs(store: ActivationStore, module: str, device: torch.device) -> PerBatch:
    return PerBatch(store, QUANTIZED + module, device)


def output_keeper(outputs: Mapping[str, PerBatch], batch: int) -> Callable[[str, Any], None]:
    return lambda name, output: outputs[name].put(batch, output, copy=True)


def _keep_inputs(inputs: PerBatch, batch: int, module: nn.Module, args: Any, kwargs: Any) -> None:
    inputs.put(batch, (args, kwargs), copy=True)
