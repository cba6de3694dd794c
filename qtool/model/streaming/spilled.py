"""Spills this run's activations to one scratch file, whose space is reused."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from qtool.model.streaming.store import ActivationStore


@dataclass(frozen=True)
class _Extent:
    start: int
    nbytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class SpilledStore(ActivationStore):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file
        self._end = 0
        self._free_starts: defaultdict[int, list[int]] = defaultdict(list)
        """The offsets of free space, by size in bytes. Every block asks for the sizes that the last one freed."""
        file.write_bytes(b"")

    def put(self, key: str, value: Any, *, copy: bool = False) -> None:
        if key in self:
            self.drop(key)
        leaves, nest = tree_flatten(value)
        self._held[key] = [self._write(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], nest

    def get(self, key: str, device: torch.device) -> Any:
        leaves, nest = self._held[key]
        values = [self._read(leaf).to(device) if isinstance(leaf, _Extent) else leaf for leaf in leaves]
        return tree_unflatten(values, nest)

    def drop(self, key: str) -> None:
        leaves, _ = self._held.pop(key)
        for extent in (leaf for leaf in leaves if isinstance(leaf, _Extent)):
            self._free_starts[extent.nbytes].append(extent.start)
        if not self._held:  # so that sizes which never come again, as a router's, do not pile up
            self._free_starts.clear()
            self._end = 0

    def clear(self) -> None:
        """Drops everything, and truncates the file."""
        super().clear()
        self._file.write_bytes(b"")

    def _write(self, tensor: Tensor) -> _Extent:
        tensor = tensor.detach().cpu()
        if torch.empty_like(tensor, device="meta").stride() != tensor.stride():  # a view with gaps or repeats
            tensor = tensor.clone()
        if free := self._free_starts[tensor.nbytes]:
            start = free.pop()
        else:
            start = self._end
            self._end += tensor.nbytes
        # Overwriting cached pages is about as fast as a copy in memory. A new file each time is several times slower.
        with self._file.open("r+b") as file:
            file.seek(start)
            file.write(_bytes_of(tensor))
        return _Extent(start, tensor.nbytes, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _read(self, extent: _Extent) -> Tensor:
        tensor = torch.empty_strided(extent.shape, extent.strides, dtype=extent.dtype, device="cpu")
        with self._file.open("rb") as file:
            file.seek(extent.start)
            if file.readinto(_bytes_of(tensor)) != extent.nbytes:
                raise OSError(f"The scratch file {self._file} was truncated during the run")
        return tensor


def _bytes_of(dense: Tensor) -> memoryview:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
