"""Stores the activations between blocks, which are all the state that a stream has."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.serialization import config as serialization

_CPU = torch.device("cpu")


class ActivationStore:
    """Stores tensors, or nested containers of them, by key."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self._device = device
        self._held: dict[str, Any] = {}

    def put(self, key: str, value: Any, *, copy: bool = False) -> None:
        """Stores a value. Pass `copy` if the model may yet change it in place."""
        self._held[key] = tree_map_only(Tensor, lambda tensor: tensor.detach().to(self._device, copy=copy), value)

    def get(self, key: str, device: torch.device) -> Any:
        """Returns a copy, which the model is free to change in place."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), self._held[key])

    def drop(self, key: str) -> None:
        del self._held[key]

    def save(self, folder: Path, keys: Iterable[str] | None = None) -> None:
        """Writes a file for each of these keys, or for all, which a later process can `restore`."""
        folder.mkdir(parents=True, exist_ok=True)
        for key in self.keys if keys is None else keys:
            content = io.BytesIO()  # on a file, torch.save would turn a full disk into a RuntimeError
            with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
                torch.save(self.get(key, _CPU), content)
            (folder / key).write_bytes(content.getbuffer())

    def restore(self, folder: Path) -> None:
        for file in sorted(folder.glob("*")):
            self.put(file.name, torch.load(file, _CPU, weights_only=True))

    def drop_all(self, prefix: str = "") -> None:
        for key in self.keys:
            if key.startswith(prefix):
                self.drop(key)

    def clear(self) -> None:
        """Drops everything and frees its space, for a store that will not be filled again soon."""
        self.drop_all()

    @property
    def keys(self) -> list[str]:
        return list(self._held)

    def __contains__(self, key: str) -> bool:
        return key in self._held


@dataclass(frozen=True)
class PerBatch:
    """A view of a store that holds one named value for each micro-batch."""

    store: ActivationStore
    name: str
    device: torch.device

    def put(self, batch: int, value: Any, *, copy: bool = False) -> None:
        self.store.put(f"{self.name}-{batch}", value, copy=copy)

    def drop(self, batch: int) -> None:
        self.store.drop(f"{self.name}-{batch}")

    def __getitem__(self, batch: int) -> Any:
        return self.store.get(f"{self.name}-{batch}", self.device)

    def __contains__(self, batch: int) -> bool:
        return f"{self.name}-{batch}" in self.store
