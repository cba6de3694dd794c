"""The tokens that a router sends to each expert."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qtool.common.team import Team
from qtool.methods.calibration import Flow
from qtool.methods.stage import BlockTask
from qtool.methods.sums import Moments, SplitSums
from qtool.model.block import Block, Call
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore


def expert_moments(
    task: BlockTask, block: Block, flow: Flow
) -> Iterator[tuple[dict[str, Tensor], tuple[Moments, Moments]]]:
    """The weights and the sums of each set of an expert's layers that some token reaches.

    The float and the quantized stream route differently, so experts are not corrected for earlier layers' errors.
    """
    for experts_module, reader_sets in task.wiring.experts.items():
        wanted = [readers for readers in reader_sets if any(layer.name in task.formats for layer in readers)]
        if not wanted:
            continue
        routed = _RoutedTokens(block, experts_module, flow, task.data.scratch)
        for readers in wanted:
            weights, sums = task.matrices(block, readers), routed.sums(readers[0], task.data.team)
            tokens = sums.count_tokens()
            task.log.note(weights, f"{tokens} calibration tokens reached this expert")
            if tokens:
                yield weights, sums.moments(readers[0].name)


class _RoutedTokens:
    """The block runs once, up to its experts. After that each expert runs alone, on its own tokens."""

    def __init__(self, block: Block, experts_module: str, flow: Flow, store: ActivationStore) -> None:
        self._block, self._flow, self._store = block, flow, store
        self._modules = block.submodules()
        self._experts = self._modules[experts_module]
        self._batches = []
        routing: Any = self._experts.routing
        running = flow.prepared(block)
        for batch in flow.batches:
            try:
                call = run_until(running, flow.call(batch), self._experts)
            except NotReached:
                continue
            store.put(f"routed-{batch}", tuple(routing(*call.args, **call.kwargs)))
            self._batches.append(batch)

    def sums(self, layer: Layer, team: Team) -> SplitSums:
        """Of the layer's inputs, each weighted by the share that the router gives this expert."""
        name = layer.name.rpartition(".")[0]
        index = int(name.rpartition(".")[2])
        device = self._block.tensors[layer.weight_key].device
        expert = self._flow.prepared(self._block.part(name).with_serving(self._block.serving))
        sums = SplitSums(layer.columns, device, len(self._flow.batches), team=team)
        for batch in self._batches:
            hidden, choices, shares = self._store.get(f"routed-{batch}", device)
            tokens, slots = torch.where(choices == index)
            if len(tokens):
                reached = run_until(expert, Call((hidden[tokens], self._experts)), self._modules[layer.name])
                sums.add(batch, reached.args[0] * shares[tokens, slots, None])
        return sums
