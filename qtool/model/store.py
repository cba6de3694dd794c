"""The activations between blocks: all the state that a stream has."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.serialization import config as serialization


class ActivationStore:
    """Tensors, or nests of them, by key: in main memory, or in `folder`, where a later process finds them again."""

    def __init__(self, folder: Path | None = None, device: torch.device | None = None) -> None:
        self._folder, self._device = folder, device or torch.device("cpu")
        self._held: dict[str, Any] = {}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def put(self, key: str, value: Any, *, copy: bool = False) -> None:
        """`copy` is for a value that the model may yet change in place."""
        value = tree_map_only(Tensor, lambda tensor: tensor.detach().to(self._device, copy=copy), value)
        if self._folder is None:
            self._held[key] = value
            return
        content = io.BytesIO()  # on a file, torch.save would turn a full disk into a RuntimeError
        with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save(value, content)
        partial = self._folder / f"{key}.partial"
        partial.write_bytes(content.getbuffer())
        partial.replace(self._folder / key)

    def get(self, key: str, device: torch.device) -> Any:
        """A copy, which the model is free to change in place."""
        if self._folder is None:
            return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), self._held[key])
        mapped = torch.load(self._folder / key, "cpu", weights_only=True, mmap=True)  # a private mapping
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), mapped)

    def drop(self, key: str) -> None:
        if self._folder is None:
            del self._held[key]
        else:
            (self._folder / key).unlink()

    def fork(self) -> "ActivationStore":
        assert self._folder is None
        twin = ActivationStore(device=self._device)
        twin._held = dict(self._held)
        return twin

    def save(self, other: "ActivationStore") -> None:
        for key in self.keys:
            other.put(key, self.get(key, torch.device("cpu")))

    def restore(self, other: "ActivationStore") -> None:
        other.save(self)

    def clear(self) -> None:
        for key in self.keys:
            self.drop(key)

    @property
    def keys(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir()) if self._folder else list(self._held)

    def __contains__(self, key: str) -> bool:
        return key in self._held if self._folder is None else (self._folder / key).exists()
