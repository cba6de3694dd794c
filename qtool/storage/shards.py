"""Writes safetensors shards a tensor at a time.

The safetensors library needs every tensor of a file in memory at once. Here the plan knows all shapes beforehand, so
the headers go first and each tensor later drops into its place.
"""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qtool.storage.checkpoint import DTYPES, INDEX_FILE, SINGLE_FILE, Header, write_json

SHARD_BYTES = 5 * 10**9
_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Shard:
    file: str
    head: bytes
    offsets: dict[str, int]
    nbytes: int


def lay_out(specs: Header) -> list[Shard]:
    parts: list[Header] = [{}]
    filled = 0
    for name, spec in specs.items():
        if filled and filled + spec.nbytes > SHARD_BYTES:
            parts.append({})
            filled = 0
        parts[-1][name] = spec
        filled += spec.nbytes
    if len(parts) == 1:
        return [_shard(SINGLE_FILE, specs)]
    return [_shard(f"model-{i:05}-of-{len(parts):05}.safetensors", part) for i, part in enumerate(parts, 1)]


def _shard(file: str, specs: Header) -> Shard:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Wide types first: every tensor is then aligned, with no gaps, which the format forbids.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + spec.nbytes
        entries[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    return Shard(file, head, {name: len(head) + start for name, start in starts.items()}, len(head) + end)


class ShardWriter:
    def __init__(self, folder: Path, specs: Header) -> None:
        self._folder = folder
        self._awaited = dict(specs)
        shards = lay_out(specs)
        self._shard_of = {name: shard for shard in shards for name in shard.offsets}
        for shard in shards:
            (folder / shard.file).write_bytes(shard.head)
        if len(shards) > 1:
            total = sum(spec.nbytes for spec in specs.values())
            weight_map = {name: shard.file for name, shard in self._shard_of.items()}
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})

    @property
    def awaited(self) -> list[str]:
        """The tensors not yet written."""
        return list(self._awaited)

    def write(self, name: str, tensor: Tensor) -> None:
        spec = self._awaited.pop(name)
        if (tensor.dtype, tuple(tensor.shape)) != spec:
            raise AssertionError(f"{name} was planned as {spec} and arrived as {tensor.dtype} {list(tensor.shape)}")
        shard = self._shard_of[name]
        with (self._folder / shard.file).open("r+b") as file:
            file.seek(shard.offsets[name])
            if tensor.numel():
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
