"""The statistics of every layer of a float model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qtool.methods.statistics.statistics import Statistics
from qtool.model.streaming.store import ActivationStore


@dataclass(frozen=True)
class ModelStatistics:
    """Each layer's statistics, up to the low-rank level. Layers that share an input share its Hessian."""

    store: ActivationStore
    first_of_group: dict[str, str] = field(default_factory=dict)
    """Maps each layer to the first layer that reads the same input, under whose name the Hessian is stored."""

    def add(self, layers: Sequence[str], statistics: Statistics) -> None:
        self.first_of_group.update(dict.fromkeys(layers, layers[0]))
        self.store.put(f"{layers[0]}.inputs", (statistics.tokens, statistics.diagonal, statistics.low_rank))

    def add_sensitivity(self, layer: str, sensitivity: Tensor) -> None:
        self.store.put(f"{layer}.sensitivity", sensitivity)

    def sensitivity(self, layer: str, device: torch.device) -> Tensor | None:
        """Returns each input column's KL if its squared rounding errors equal its rows' mean squared weight."""
        return self.store.get(key, device) if (key := f"{layer}.sensitivity") in self.store else None

    def get(self, layer: str, device: torch.device) -> Statistics | None:
        """Returns a layer's statistics, or None if no calibration token reached it."""
        if layer not in self.first_of_group:
            return None
        return Statistics(*self.store.get(f"{self.first_of_group[layer]}.inputs", device))
