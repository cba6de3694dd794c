"""Writes safetensors shards a tensor at a time.

The safetensors library needs every tensor of a file in memory at once. Here the plan knows all shapes beforehand, so
the headers go first and each tensor later drops into its place.
"""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.storage.checkpoint import DTYPE_CODES, SINGLE_FILE, Header
from qtool.storage.disk import flush

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Shard:
    file: str
    head: bytes
    offsets: dict[str, int]
    nbytes: int
    conversions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """The function to apply before writing, for each tensor that the file holds reordered or with other values."""
    spans: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """The (offset, length) ranges in the file, for each tensor that is not written as one range of its own size."""
    nameless_digest: str | None = None
    """A hash of the header without the model's name, if it has one. Headers with equal hashes fit the same data."""


def lay_out(specs: Header, limit: float | None = None) -> list[Shard]:
    parts: list[Header] = [{}]
    filled = 0
    for name, spec in specs.items():
        if filled and filled + spec.nbytes > (limit or SHARD_BYTES):
            parts.append({})
            filled = 0
        parts[-1][name] = spec
        filled += spec.nbytes
    if len(parts) == 1:
        return [one_shard(SINGLE_FILE, specs)]
    return [one_shard(f"model-{i:05}-of-{len(parts):05}.safetensors", part) for i, part in enumerate(parts, 1)]


def one_shard(file: str, specs: Header, metadata: Mapping[str, str] = {}) -> Shard:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts = {}
    end = 0
    # Wide types first: every tensor is then aligned, with no gaps, which the format forbids.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name] = end
        end += spec.nbytes
        entries[name] = {"dtype": DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return Shard(file, head, {name: len(head) + start for name, start in starts.items()}, len(head) + end)


def shard_index(specs: Header, shards: Sequence[Shard]) -> dict[str, Any] | None:
    """Returns the content of model.safetensors.index.json, or None if there is only one shard."""
    total = sum(spec.nbytes for spec in specs.values())
    weight_map = {name: shard.file for shard in shards for name in shard.offsets}
    return {"metadata": {"total_size": total}, "weight_map": weight_map} if len(shards) > 1 else None


class ShardWriter:
    """Writes tensors into preallocated shards. Existing files keep their data, which counts only after `keep`."""

    def __init__(self, folder: Path, specs: Header, shards: Sequence[Shard]) -> None:
        self.folder = folder
        self._specs = specs
        self._awaited = {name: shard for shard in shards for name in shard.offsets}
        self.awaited = self._awaited.keys()
        """The names of the tensors that are not yet written."""
        self._unflushed = {shard.file for shard in shards}
        self.checksums: dict[str, int] = {}
        """The CRC-32 of each tensor written so far."""
        for shard in shards:
            (folder / shard.file).touch()
            with (folder / shard.file).open("r+b") as file:
                file.write(shard.head)
                file.truncate(shard.nbytes)

    def write(self, name: str, tensor: Tensor) -> None:
        shard = self._awaited.pop(name)
        spec = self._specs[name]
        if (tensor.dtype, tuple(tensor.shape)) != spec:
            raise AssertionError(f"{name} was planned as {spec} and arrived as {tensor.dtype} {list(tensor.shape)}")
        if name in shard.conversions:
            tensor = shard.conversions[name](tensor.cpu())
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
        with (self.folder / shard.file).open("r+b") as file:
            start = 0
            for offset, length in self._spans(shard, name):
                file.seek(offset)
                start += file.write(data[start : start + length])
        self.checksums[name] = zlib.crc32(data)
        self._unflushed.add(shard.file)

    def keep(self, checksums: Mapping[str, int]) -> bool:
        """Marks tensors from an earlier run as written, and returns whether the files match their checksums."""
        return all(name in self._awaited and self._read_back(name) == wanted for name, wanted in checksums.items())

    def adopt(self, path: Path) -> None:
        """Moves in a whole shard that another worker wrote, and marks its tensors as written."""
        path.replace(self.folder / path.name)
        for name in [name for name, shard in self._awaited.items() if shard.file == path.name]:
            self._read_back(name)

    def take_unflushed(self) -> list[Path]:
        """Returns the files that have changed since the last call, for the caller to sync to disk."""
        files = [self.folder / file for file in sorted(self._unflushed)]
        self._unflushed.clear()
        return files

    def flush(self) -> None:
        flush(*self.take_unflushed())

    def _read_back(self, name: str) -> int:
        shard = self._awaited.pop(name)
        with (self.folder / shard.file).open("rb") as file:
            self.checksums[name] = 0
            for offset, length in self._spans(shard, name):
                file.seek(offset)
                self.checksums[name] = zlib.crc32(file.read(length), self.checksums[name])
        return self.checksums[name]

    def _spans(self, shard: Shard, name: str) -> Sequence[tuple[int, int]]:
        return shard.spans.get(name) or [(shard.offsets[name], self._specs[name].nbytes)]
