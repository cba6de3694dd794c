"""The tokens that a router sends to each expert."""

from typing import Any

import torch

from qtool.common.team import Team
from qtool.methods.statistics.calibration import Flow
from qtool.methods.statistics.sums import SplitSums
from qtool.model.block import Block, Call
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.streaming.store import ActivationStore, PerBatch


class RoutedTokens:
    """The block runs once, up to its experts. After that each expert runs alone, on its own tokens."""

    def __init__(self, block: Block, experts_module: str, flow: Flow, store: ActivationStore) -> None:
        self._block, self._flow, self._modules = block, flow, block.submodules()
        self._experts = self._modules[experts_module]
        self._routed = PerBatch(store, f"routed-{experts_module}", next(iter(block.tensors.values())).device)
        self._batches = []
        routing: Any = self._experts.routing
        running = flow.prepared(block)
        for batch in flow.batches:
            try:
                call = run_until(running, flow.call(batch), self._experts)
            except NotReached:
                continue
            self._routed.put(batch, tuple(routing(*call.args, **call.kwargs)))
            self._batches.append(batch)

    def sums(self, layer: Layer, team: Team) -> SplitSums:
        """Of the layer's inputs, each multiplied by the weight that the router gives this expert."""
        name = layer.name.rpartition(".")[0]
        index = int(name.rpartition(".")[2])
        expert = self._flow.prepared(self._block.part(name).with_serving(self._block.serving))
        sums = SplitSums(layer.columns, self._routed.device, len(self._flow.batches), team=team)
        for batch in self._batches:
            hidden, choices, routing_weights = self._routed[batch]
            tokens, slots = torch.where(choices == index)
            if len(tokens):
                reached = run_until(expert, Call((hidden[tokens], self._experts)), self._modules[layer.name])
                sums.add(batch, reached.args[0] * routing_weights[tokens, slots, None])
        return sums
