"""How much an error in each layer's output moves the model's predictions, from one backward pass over a few windows.

The gradients' covariance is the Fisher information of the predictions, which is the curvature of the KL.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.devices import to_host
from qtool.common.process_group import ProcessGroup
from qtool.methods.fisher.sensitivities import random_signs
from qtool.model.block import Block
from qtool.model.experts import mixes_plainly
from qtool.model.layers import Layer
from qtool.model.streaming.halving import pieces
from qtool.model.streaming.store import ActivationStore
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.sampling import evenly

_SAMPLED_WINDOW_TOKENS = 512
MOST_KEPT_WINDOWS = 32
"""Whose gradients go to disk whole. Of the others, only each token's norm does."""
_TOKEN_POWER = 0.3
_TOKEN_LIMITS = (0.2, 4.0)
"""A token's gradient is one noisy draw, so its weight is tempered. With 0.5, a Hessian would follow it in full."""
_FIRST_TOKEN_LIMITS = (1e-3, 100.0)


def guided_length(guide_windows: int, windows: int, length: int) -> int:
    """A guide that sees every window sees each whole, so that it can weigh every token."""
    return length if guide_windows >= windows else min(length, _SAMPLED_WINDOW_TOKENS)


@dataclass
class _Seen:
    """At one layer's output, for each micro-batch."""

    norms: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class FisherGradients:
    store: ActivationStore
    windows: int
    batch_sizes: Sequence[int] = ()
    """The windows in each of the calibration's micro-batches, if the guide has seen every one of their tokens."""
    halvings: int = 0
    """How often those micro-batches are halved."""

    def has_gradients(self, layer: str) -> bool:
        return f"gradients-{layer}" in self.store

    def gradients(self, layer: str, device: torch.device) -> Tensor:
        """At the layer's output, [tokens, rows] over the kept windows."""
        return self.store.get(f"gradients-{layer}", device)

    def token_weights(self, layers: Iterable[str], device: torch.device, process_group: ProcessGroup) -> list[Tensor]:
        """For each micro-batch of this process, how much an error in these layers counts at each token, as [tokens, 1].

        Empty where that is not known.
        """
        if not self.batch_sizes or (energy := self._energy(layers)) is None:
            return []
        if not 0 < (usual := float(energy[:, 1:].mean())) < torch.inf:
            return []
        weights = (energy / usual).pow_(_TOKEN_POWER).clamp_(*_TOKEN_LIMITS).to(device)
        own = process_group.shard(weights.split(list(self.batch_sizes)))
        return [part[piece].reshape(-1, 1) for part in own for piece in pieces(len(part), part.shape[1], self.halvings)]

    def first_token_weight(self, layers: Iterable[str]) -> float | None:
        """How much an error in these layers counts at a window's first token, against one at any other.

        Attention rests on that token, and its huge activations must cancel in the end.
        """
        if (energy := self._energy(layers)) is None:
            return None
        first = float(energy[:, 0].mean())
        others = float(energy[:, 1:].mean())
        least, most = _FIRST_TOKEN_LIMITS
        return min(max((first / others) ** 0.5, least), most) if 0 < others < torch.inf and first >= 0 else None

    def _energy(self, layers: Iterable[str]) -> Tensor | None:
        """Of the gradients at these layers' outputs, [windows, tokens]."""
        keys = (key for name in layers if (key := f"energy-{name}") in self.store)
        found = [self.store.get(key, torch.device("cpu")) for key in keys]
        return torch.stack(found).sum(0) if found else None

    def record(
        self, backward: Callable[[], None], block: Block, layers: Mapping[str, Layer], sizes: Sequence[int]
    ) -> None:
        """Stores the layers' gradients while `backward` runs micro-batches of `sizes` windows back through a block."""
        modules = block.submodules()
        own = [layers[name] for name in modules if name in layers and layers[name].kind == "linear"]
        seen = {layer: _Seen() for layer in own if not layer.expert}
        # An experts module counts as one layer, for which the last layer of its first expert stands.
        last_layers = (layer for layer in own if layer.ends_an_expert and not layer.is_repeat)
        seen |= {layer: _Seen() for layer in last_layers if mixes_plainly(modules[layer.experts_module])}
        kept = evenly(range(self.windows), MOST_KEPT_WINDOWS)

        def note(layer: Layer, gradient: Tensor) -> None:
            rows = gradient.reshape(-1, layer.rows)
            found = seen[layer]
            if len(found.norms) < len(sizes) and keeps_gradients(layer):
                windows = enumerate(rows.tensor_split(sizes[len(found.norms)]), sum(sizes[: len(found.norms)]))
                found.gradients += [own.to(torch.bfloat16, copy=True) for index, own in windows if index in kept]
            found.norms.append(rows.float().norm(dim=1))

        def watch(layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(partial(note, layer))

        with ExitStack() as hooks:
            for layer in seen:
                hooks.enter_context(modules[layer.compared_module].register_forward_hook(partial(watch, layer)))
            backward()
        measured: dict[str, Tensor] = {}
        while seen:
            layer, found = seen.popitem()
            # The lengths differ where a router picks a layer's tokens.
            lengths = {len(norms) / size for norms, size in zip(found.norms, sizes, strict=False)}
            if len(found.norms) == len(sizes) and len(lengths) == 1 and min(lengths) > 1 and min(lengths).is_integer():
                measured |= self._measures(layer, block, found)
        for key, tensor in zip(measured, to_host(list(measured.values())), strict=True):
            self.store.put(key, tensor)

    def _measures(self, layer: Layer, block: Block, seen: _Seen) -> dict[str, Tensor]:
        # Rounding errors are in proportion to the weights.
        size = torch.linalg.vector_norm(block.tensors[layer.weight_key], dtype=torch.float32) ** 2 / layer.rows
        energy = {f"energy-{layer.compared_module}": torch.cat(seen.norms).view(self.windows, -1).square_().mul_(size)}
        return energy | ({f"gradients-{layer.compared_module}": torch.cat(seen.gradients)} if seen.gradients else {})


def keeps_gradients(layer: Layer) -> bool:
    """Not for an MLP's widening layers, whose outputs hardly act together. Three times is a fused q, k and v."""
    if layer.expert:
        return layer.ends_an_expert
    return layer.rows <= 2 * layer.columns or layer.rows == 3 * layer.columns


def tempered(gradients: Tensor) -> Tensor:
    """So that a few tokens do not decide for all."""
    return gradients * gradients.norm(dim=-1, keepdim=True, dtype=torch.float32).clamp(min=SMALLEST_NORMAL).rsqrt()


def fisher_probe(generator: torch.Generator, batch: int, tokens: slice, logits: Tensor) -> Tensor:
    """Its gradient, with random signs, has the covariance of a sampled label's, and far less noise."""
    likely = logits.detach().softmax(-1)
    (count, vocabulary) = logits.shape
    # Each token reads the same signs from another place, which costs far less than drawing its own.
    signs = random_signs((vocabulary + count - 1,), generator, likely)
    # That sharing would show in a sum over tokens, unless each token has one sign of its own too.
    draws = likely.sqrt().mul_(signs.unfold(0, vocabulary, 1)).mul_(random_signs((count, 1), generator, likely))
    return torch.dot(logits.flatten(), draws.addcmul_(likely, draws.sum(-1, keepdim=True), value=-1).flatten())
