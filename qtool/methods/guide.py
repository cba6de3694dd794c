"""How much an error in each layer's output moves the model's predictions, from one backward pass over a few windows.

The gradients' covariance is the Fisher information of the predictions, which is the curvature of the KL.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.progress import tracked
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.tape import Tape
from qtool.numeric.format import SMALLEST_NORMAL

GUIDE_WINDOW_TOKENS = 512
_FIRST_TOKEN_LIMITS = (1e-3, 100.0)


@dataclass(frozen=True)
class Guide:
    store: ActivationStore
    windows: int

    @classmethod
    def measured(
        cls,
        skeleton: Skeleton,
        weights: Weights,
        windows: Tensor,
        stores: tuple[ActivationStore, ActivationStore],
        seed: int,
        first_block: int = 0,
    ) -> "Guide":
        """The first of the `stores` is kept. Nothing is measured for the blocks before `first_block`."""
        guide, device = cls(stores[0], len(windows)), skeleton.model.device
        tape = Tape.start(skeleton, weights, windows[:, :GUIDE_WINDOW_TOKENS].split(1), stores[1])
        for _ in tracked("Running the float model", skeleton.blocks):
            tape.advance(tape.load_next())
        tape.back_from_logits(partial(_fisher_probe, torch.Generator().manual_seed(seed)), {})
        for name in tracked("Measuring gradients", skeleton.blocks[first_block:][::-1]):
            guide._take_back(tape, tape.prepared(skeleton.load_block(name, weights, device)), skeleton.layers)
        stores[1].clear()
        return guide

    def gradients(self, layer: str, device: torch.device) -> list[Tensor]:
        """At the layer's output, [tokens, rows] for each window. Empty where they were not kept."""
        return self.store.get(f"gradients-{layer}", device) if f"gradients-{layer}" in self.store else []

    def first_token_share(self, layers: Iterable[str]) -> float | None:
        """How much an error in these layers counts at a window's first token, against one at any other.

        Attention rests on that token, and its huge activations must cancel in the end.
        """
        keys = (key for name in layers if (key := f"energy-{name}") in self.store)
        found = [self.store.get(key, torch.device("cpu")) for key in keys]
        first, others = torch.stack(found).sum(0).tolist() if found else (0, 0)
        least, most = _FIRST_TOKEN_LIMITS
        return min(max((first / others) ** 0.5, least), most) if 0 < others < torch.inf and first >= 0 else None

    def _take_back(self, tape: Tape, block: Block, layers: Mapping[str, Layer]) -> None:
        modules = block.submodules()
        own = [layers[name] for name in modules if name in layers and layers[name].kind == "linear"]
        seen: dict[Layer, list[Tensor]] = {layer: [] for layer in own if not layer.expert}

        def watch(layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda gradient: seen[layer].append(_kept(layer, gradient)))

        with ExitStack() as hooks:
            for layer in seen:
                hooks.enter_context(modules[layer.name].register_forward_hook(partial(watch, layer)))
            tape.back_through(block.run)
        for layer, gradients in seen.items():
            if len(gradients) == self.windows and all(len(each) > 1 for each in gradients):
                self._keep(layer, block, gradients)

    def _keep(self, layer: Layer, block: Block, gradients: list[Tensor]) -> None:
        # Rounding errors are in proportion to the weights.
        size = torch.linalg.vector_norm(block.tensors[layer.weight_key], dtype=torch.float32) ** 2 / layer.rows
        energy = torch.stack([each.float().square().sum(1) for each in gradients]) * size
        self.store.put(f"energy-{layer.name}", torch.stack([energy[:, 0].mean(), energy[:, 1:].mean()]))
        if keeps_gradients(layer):
            self.store.put(f"gradients-{layer.name}", gradients)


def keeps_gradients(layer: Layer) -> bool:
    """Not for an MLP's widening layers, whose outputs hardly act together. Three times is a fused q, k and v."""
    return layer.rows <= 2 * layer.columns or layer.rows == 3 * layer.columns


def tempered(gradients: Tensor) -> Tensor:
    """So that a few tokens do not decide for all."""
    return gradients * gradients.norm(dim=-1, keepdim=True, dtype=torch.float32).clamp(min=SMALLEST_NORMAL).rsqrt()


def _kept(layer: Layer, gradient: Tensor) -> Tensor:
    rows = gradient.reshape(-1, layer.rows)
    return (rows if keeps_gradients(layer) else rows.norm(dim=1, keepdim=True)).to(torch.bfloat16, copy=True)


def _fisher_probe(generator: torch.Generator, batch: int, tokens: slice, logits: Tensor) -> Tensor:
    """Its gradient, with random signs, has the covariance of a sampled label's, and far less noise."""
    likely, (count, vocabulary) = logits.detach().softmax(-1), logits.shape
    # Each token reads the same signs from another place, which costs far less than drawing its own.
    signs = torch.randint(2, (vocabulary + count - 1,), generator=generator).mul_(2).sub_(1).to(likely)
    draws = likely.sqrt().mul_(signs.unfold(0, vocabulary, 1))
    return torch.dot(logits.flatten(), draws.addcmul_(likely, draws.sum(-1, keepdim=True), value=-1).flatten())
