"""Finds where an AWQ or SmoothQuant scale on a layer's inputs can be folded into the preceding norm or linear layer.

Pairs are proposed from the block's graph and shapes. One is accepted only if random scales leave the block's output
unchanged, so no architecture is named.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from qtool.common.devices import to_device
from qtool.model.block import Block, Call, flat_output, float_leaves
from qtool.model.layers import Layer, qualified
from qtool.model.trace import BlockGraph
from qtool.numeric.format import SMALLEST_NORMAL

_PRODUCERS_TRIED = 3
_TOLERANCE = 1e-3
"""The output change allowed for a folded scale, relative to the change from scaling only the consumers."""
_NOISE = 1e-6


@dataclass(frozen=True)
class Fold:
    producer: str
    consumers: tuple[Layer, ...]
    channels: Tensor
    """The producer's output channel behind each input of the consumers. With GQA, several inputs share one."""
    layer: Layer | None = None
    """The layer that absorbs the scales if it is a linear layer, or None if it is a norm."""
    offset: float = 0.0
    """The constant added to a norm's weight: 1 if it multiplies by (1 + weight), as Gemma's does."""
    sharing: int = 1
    """The number of consumer inputs that read each of the producer's channels."""

    @property
    def keys(self) -> list[str]:
        own = [qualified(self.producer, part) for part in ("weight", "bias")]
        return [*own, *(layer.weight_key for layer in self.consumers)]

    def shared(self, values: Tensor) -> Tensor:
        """Averages per-channel values over the inputs that must get the same scale."""
        members = self.channels.argsort(stable=True).view(-1, self.sharing)
        means = values[members].mean(1, keepdim=True).expand_as(members)
        return torch.empty_like(values).index_put_((members,), means)

    def storable(self, block: Block, scales: Tensor) -> Tensor:
        """Adjusts the scales so that the norm's new weight is exact in its stored dtype."""
        if self.layer:
            return scales
        weight = block.tensors[qualified(self.producer, "weight")]
        gain = weight.float() + self.offset
        nudged = gain / ((gain / scales - self.offset).to(weight.dtype).float() + self.offset)
        return nudged.where(nudged.isfinite() & (nudged > 0), 1.0)

    def divisors(self, block: Block, scales: Tensor) -> Tensor:
        """Returns the divisor of each output channel of the producer that cancels the consumers' scales."""
        outputs = self.layer.rows if self.layer else len(block.tensors[qualified(self.producer, "weight")])
        return scales.new_ones(outputs).index_put_((self.channels,), scales)

    def apply(self, block: Block, scales: Tensor) -> Block:
        """Returns the block with the consumers' weight columns multiplied by `scales`, and the producer divided."""
        key = qualified(self.producer, "weight")
        bias = qualified(self.producer, "bias")
        weight = block.tensors[key].float()
        divisors = self.divisors(block, scales)
        if self.layer:
            changed = {key: self.layer.oriented(self.layer.oriented(weight) / divisors[:, None])}
        else:
            changed = {key: (weight + self.offset) / divisors - self.offset}
        if bias in block.tensors:
            changed[bias] = block.tensors[bias].float() / divisors
        return scale_inputs(block.with_tensors(changed), self.consumers, scales)


def scale_inputs(block: Block, layers: tuple[Layer, ...], scales: Tensor) -> Block:
    def scaled(layer: Layer) -> Tensor:
        return layer.oriented(layer.oriented(block.tensors[layer.weight_key]).float() * scales)

    return block.with_tensors({layer.weight_key: scaled(layer) for layer in layers})


def without_gains(expected: Tensor, found: Tensor) -> Tensor:
    """Rescales each channel of `found` [rows, channels] to fit `expected` best, which undoes any folded scale."""
    gains = (expected * found).sum(0) / found.square().sum(0).clamp(min=SMALLEST_NORMAL)
    return found * gains.clamp(min=0)


@torch.no_grad()
def same_function(block: Block, variant: Block, probe: Call) -> bool:
    probe = probe.to(torch.float32)
    expected, found = (flat_output(each.to(torch.float32).run(probe)) for each in (block, variant))
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


@torch.no_grad()
def find_folds(block: Block, graph: BlockGraph, probe: Call, seed: int) -> list[Fold]:
    block = block.to(torch.float32)
    probe = probe.to(torch.float32)
    expected = float_leaves(block.run(probe))
    noise = _NOISE * _norms(expected)
    generator = torch.Generator().manual_seed(seed)

    def change(variant: Block) -> Tensor:
        """Returns the norm of the change in each output separately, so that a large one cannot hide another."""
        found = float_leaves(variant.run(probe))
        return _norms([one - other for one, other in zip(found, expected, strict=True)])

    def holds(fold: Fold) -> Tensor:
        # Powers of two cancel exactly, so what is left is the pair's fault and not rounding.
        draws = torch.randint(4, (fold.layer.rows if fold.layer else len(fold.channels),), generator=generator)
        scales = to_device(torch.tensor([0.25, 0.5, 2.0, 4.0])[draws], fold.channels.device)[fold.channels]
        left = change(fold.apply(block, scales))
        allowed = _TOLERANCE * change(scale_inputs(block, fold.consumers, scales))
        return (left.norm() < allowed.norm()) & (left <= allowed + noise).all()

    # Each set's next proposal is tried in one round, which waits for the device once.
    unsettled = {consumers: _proposals(block, graph, consumers) for consumers in graph.input_groups}
    found = {}
    while tried := [fold for proposals in unsettled.values() if (fold := next(proposals, None))]:
        for fold in compress(tried, torch.stack([holds(fold) for fold in tried]).tolist()):
            found[fold.consumers] = fold
            del unsettled[fold.consumers]
    return [found[consumers] for consumers in graph.input_groups if consumers in found]


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.norm() for tensor in tensors]) if tensors else torch.zeros(0)


def _proposals(block: Block, graph: BlockGraph, consumers: tuple[Layer, ...]) -> Iterator[Fold]:
    first = consumers[0]
    if first.name not in graph.order:
        return
    linears = {layer.name: layer for members in graph.input_groups for layer in members}
    parent = block.submodules().get(first.name.rpartition(".")[0], block.module)
    # Attention modules have many names for the width of a head. A wrong guess only fails that test.
    head_dims = sorted({size for name, size in vars(parent).items() if "head" in name and type(size) is int})
    inputs = torch.arange(first.columns, device=block.tensors[first.weight_key].device)
    for name in graph.order[: graph.order.index(first.name)][::-1][:_PRODUCERS_TRIED]:
        if name in linears:
            for channels, sharing in _channel_maps(linears[name].rows, inputs, head_dims):
                yield Fold(name, consumers, channels, linears[name], sharing=sharing)
        elif block.tensors[qualified(name, "weight")].shape == inputs.shape:
            yield Fold(name, consumers, inputs)
            yield Fold(name, consumers, inputs, offset=1.0)


def _channel_maps(outputs: int, inputs: Tensor, head_dims: list[int]) -> Iterator[tuple[Tensor, int]]:
    """Yields the common mappings from a linear layer's outputs to the next one's inputs, each with its fan-out."""
    width = len(inputs)
    if outputs % width == 0:  # all of them, or one part of a fused layer
        yield from ((inputs + start, 1) for start in reversed(range(0, outputs, width)[-3:]))
    values = outputs if outputs < width else (outputs - width) // 2  # alone, or last of a fused q, k, v
    for head_dim in (size for size in reversed(head_dims) if size > 0 and width % size == 0):
        head = inputs // head_dim
        within = inputs % head_dim
        if 0 < values < width and values % head_dim == 0 and width % values == 0:
            yield outputs - values + head // (width // values) * head_dim + within, width // values
        if outputs == 3 * width:  # q, k and v interleaved head by head
            yield (3 * head + 2) * head_dim + within, 1
