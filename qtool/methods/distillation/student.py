"""The distillation student: a rounded model with trainable gains on its scales, minimums, norms and biases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Grid, Quantized

Gains = dict[str, Tensor]
"""Relative changes, of which zero is none. A vector's is under its key, and a matrix's under "key:part"."""


@dataclass(frozen=True)
class Student:
    skeleton: Skeleton
    """The runnable model, which rounds inputs and the KV cache as a server would."""
    rounded: Callable[[str], Quantized | None]
    """Reads a quantized matrix by the key of its weight, or of one that is tied to it."""
    floats: Weights
    """Reads every tensor that is not quantized, as it is stored."""
    frozen: frozenset[str] = frozenset()
    """The keys of the tensors that must not change, since the output file could not store the change."""

    def keys_of(self, part: str | None) -> list[str]:
        """Lists a block's tunable tensors, or with None the vectors outside the blocks. Tied tensors are excluded."""
        skeleton = self.skeleton
        keys = skeleton.outer_keys if part is None else skeleton.keys_of(part)
        dimensions = (1,) if part is None else (1, 2)
        untouched = skeleton.tied_keys | self.frozen
        return [key for key in keys if len(skeleton.shapes.get(key, ())) in dimensions and key not in untouched]

    def no_gains(self, part: str | None) -> Gains:
        gains: Gains = {}
        for key in self.keys_of(part):
            if quantized := self.rounded(key):
                tuned = {name: quantized.grid[name] for name in quantized.format.tuned_parts}
                gains |= {f"{key}:{name}": torch.zeros(values.shape) for name, values in tuned.items()}
                gains |= {f"{key}:rows": torch.zeros(len(values), 1) for values in list(tuned.values())[:1]}
            elif len(self.skeleton.shapes[key]) == 1 and self.floats(key).is_floating_point():
                gains[key] = torch.zeros(self.skeleton.shapes[key])
        return gains

    def weights(self, gains: Mapping[str, Tensor]) -> Weights:
        """Returns a reader of the weights as they would be stored, with their scales moved by the trainable `gains`."""

        def read(key: str) -> Tensor:
            if (quantized := self.rounded(key)) is None:
                return self.vector(key, gains)
            wanted = _scaled_parts(key, quantized, gains)
            stored = self.matrix(key, quantized, gains).grid
            passing = {name: stored[name].float() + (values - values.detach()) for name, values in wanted.items()}
            layer = self.skeleton.layers[key.removesuffix(".weight")]
            return layer.oriented(quantized.format.decode(quantized.codes, stored | passing)).contiguous()

        return read

    def vector(self, key: str, gains: Mapping[str, Tensor]) -> Tensor:
        stored = self.floats(key)
        if key not in gains:
            return stored
        wanted = stored.to(gains[key]) * (1 + gains[key])
        return wanted.detach().to(stored.dtype).float() + (wanted - wanted.detach())

    @torch.no_grad()
    def matrix(self, key: str, quantized: Quantized, gains: Mapping[str, Tensor]) -> Quantized:
        wanted = _scaled_parts(key, quantized, gains)
        return replace(quantized, grid=quantized.format.with_tuned(quantized.grid, wanted))


def _scaled_parts(key: str, quantized: Quantized, gains: Mapping[str, Tensor]) -> Grid:
    """Applies the gains to a matrix's scales and minimums."""
    # A minimum follows its scale, so that one gain stretches a group and the other moves it.
    if f"{key}:scales" not in gains:
        return {}
    shared = 1 + gains[f"{key}:scales"] + gains[f"{key}:rows"]
    factors = {
        name: shared if name == "scales" else shared + gains[f"{key}:{name}"] for name in quantized.format.tuned_parts
    }
    return {name: quantized.grid[name].float() * factor for name, factor in factors.items()}
