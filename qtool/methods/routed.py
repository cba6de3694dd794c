"""The tokens that a router sends to each expert."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qtool.methods.guard import Moments
from qtool.methods.hessians import check_finite
from qtool.methods.holdout import first_held_row
from qtool.methods.work import Flow, Work
from qtool.model.block import Block, Call
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore
from qtool.model.trace import Wiring
from qtool.numeric.products import Gram


def expert_moments(
    work: Work, block: Block, wiring: Wiring, flow: Flow, store: ActivationStore
) -> Iterator[tuple[dict[str, Tensor], tuple[Moments, Moments]]]:
    """For each set of an expert's layers that some token reaches: their weights, the sums to fit on, and those held
    aside. The two streams route differently, so there is no drift to aim past."""
    for bank, sets in wiring.experts.items():
        wanted = [layers for readers in sets if (layers := [layer for layer in readers if layer.name in work.formats])]
        routed = _Routed(block, bank, flow, store) if wanted else None
        for layers in wanted:
            assert routed
            weights = {layer.name: work.matrix(layer) for layer in layers}
            fitted, held, tokens = routed.moments(weights, layers[0])
            work.log.note(weights, f"{tokens} calibration tokens reached this expert")
            if tokens:
                yield weights, (fitted, held)


class _Routed:
    """The block runs once, up to the bank. After that each expert runs alone, on its own tokens."""

    def __init__(self, block: Block, bank: str, flow: Flow, store: ActivationStore) -> None:
        self._block, self._modules, self._flow, self._store = block, block.submodules(), flow, store
        self._bank, self._batches, running = self._modules[bank], [], flow.prepared(block)
        for batch in flow.batches:
            try:
                call = run_until(running, flow.call(batch), self._bank)
            except NotReached:
                continue
            store.put(f"routed-{batch}", (*call.args, *call.kwargs.values()))
            self._batches.append(batch)

    def moments(self, weights: Mapping[str, Tensor], layer: Layer) -> tuple[Moments, Moments, int]:
        name, block = layer.name.rpartition(".")[0], self._block
        device = block.tensors[layer.weight_key].device
        own = {key: tensor for key, tensor in block.tensors.items() if key.startswith(f"{name}.")}
        expert = self._flow.prepared(Block(name, self._modules[name], own))
        fitted, held = Gram(layer.columns, device), Gram(layer.columns, device)
        for batch in self._batches:
            hidden, choices, shares = self._store.get(f"routed-{batch}", device)
            tokens, slots = torch.where(choices == int(name.rpartition(".")[2]))
            if len(tokens):
                reached = run_until(expert, Call((hidden[tokens], self._bank)), self._modules[layer.name])
                inputs = reached.args[0] * shares[tokens, slots, None]
                split = first_held_row(batch, len(self._flow.batches), len(inputs))
                fitted.add(inputs[:split])
                held.add(inputs[split:])
        no_drift = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        sums = Moments(fitted.total(), no_drift), Moments(held.total(), no_drift)
        for part in sums:
            check_finite(part.hessian, layer.name)
        return *sums, fitted.rows + held.rows
