"""Reads llama.cpp's importance matrix (imatrix) files in both of their formats, and writes them as GGUF."""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from qtool.common.errors import InputError, abridged
from qtool.outputs.gguf.reading import GgufModel
from qtool.storage.disk import flush

_SUMS = ".in_sum2"
_COUNTS = ".counts"
_INT = struct.Struct("<i")
_LONGEST_NAME = 256
_USUAL_CHUNK_SIZE = 512
"""The tokens in one of llama-imatrix's chunks by default. The legacy format counts only chunks."""
_ADVICE = "Give a file that llama-imatrix or qtool's --imatrix-out wrote for this model."


class ImatrixEntry(NamedTuple):
    """The input statistics of one GGUF tensor, which is one matrix or a stack of them."""

    sums: Tensor
    """The sum of x² over tokens for each column, as one vector with a stack's matrices end to end."""
    counts: Tensor
    """The number of tokens for each matrix, or one number for the whole stack."""


def read_entries(path: Path) -> dict[str, ImatrixEntry]:
    """Returns an imatrix file's entries by GGUF tensor name. The first bytes tell which format it has."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. {_ADVICE}")
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
        file.seek(0)
        entries = _gguf_entries(path) if is_gguf else _legacy_entries(file, path)
    if not entries:
        raise InputError(f"The imatrix {path} is empty. {_ADVICE}")
    if invalid := _invalid(entries):
        raise InputError(f"The imatrix {path} has negative or non-finite values for {invalid}. Fetch or make it again.")
    return entries


def write_entries(path: Path, entries: Mapping[str, ImatrixEntry], chunk_count: int, chunk_size: int) -> None:
    """Writes an imatrix as GGUF, atomically. Each entry must have a count for each of its matrices."""
    if invalid := _invalid(entries):
        raise InputError(f"The inputs of {invalid} are not finite, so no imatrix was written. Check the source model.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    writer = gguf.GGUFWriter(draft, "")
    writer.kv_data[0].clear()  # an imatrix names no architecture
    writer.add_type(gguf.GGUFType.IMATRIX)
    # llama-quantize requires this key and copies it into its output, so it must not name the user's data.
    writer.add_array(gguf.Keys.IMatrix.DATASETS, ["qtool"])
    writer.add_uint32(gguf.Keys.IMatrix.CHUNK_COUNT, chunk_count)
    writer.add_uint32(gguf.Keys.IMatrix.CHUNK_SIZE, chunk_size)
    for name, entry in entries.items():
        writer.add_tensor(name + _SUMS, entry.sums.view(len(entry.counts), -1).numpy())
        writer.add_tensor(name + _COUNTS, entry.counts.view(-1, 1).numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _invalid(entries: Mapping[str, ImatrixEntry]) -> str:
    """Names the entries that hold a negative or non-finite value. The text is empty if there are none."""
    return abridged(name for name, entry in entries.items() if not all((t.isfinite() & (t >= 0)).all() for t in entry))


def _gguf_entries(path: Path) -> dict[str, ImatrixEntry]:
    file = GgufModel.open(path)
    names = dict.fromkeys(name.rpartition(".")[0] for name in file.tensors if name.endswith((_SUMS, _COUNTS)))
    if not names:
        raise InputError(f"{path} is a GGUF file, but not an imatrix. {_ADVICE}")
    entries = {}
    for name in names:
        parts = [name + _SUMS, name + _COUNTS]
        if not all(part in file.tensors and file.tensors[part].kind == "F32" for part in parts):
            raise _damaged(path, f"{name} lacks its fp32 sums or counts")
        if any(0 in file.tensors[part].shape for part in parts):
            raise _damaged(path, f"{name} has no values")
        entries[name] = ImatrixEntry(*(file.whole_tensor(part).flatten() for part in parts))
    return entries


def _legacy_entries(file: BinaryIO, path: Path) -> dict[str, ImatrixEntry]:
    size = path.stat().st_size

    def take(count: int) -> bytes:
        if not 0 < count <= size - file.tell():
            raise _damaged(path, "it ends before its entries do")
        return file.read(count)

    def number() -> int:
        return _INT.unpack(take(_INT.size))[0]

    entries: dict[str, ImatrixEntry] = {}
    for _ in range(number()):
        if not 0 < (length := number()) <= _LONGEST_NAME:
            if not entries:
                raise InputError(f"{path} is not an imatrix, in either of llama.cpp's formats. {_ADVICE}")
            raise _damaged(path, f"entry {len(entries) + 1} has no name")
        name = take(length).decode(errors="replace")
        chunks = number() or 1  # as llama-quantize takes it
        values = torch.from_numpy(np.frombuffer(take(4 * number()), "<f4").astype(np.float32))
        entries[name] = ImatrixEntry(values * _USUAL_CHUNK_SIZE, torch.tensor([float(chunks * _USUAL_CHUNK_SIZE)]))
    return entries


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"The imatrix {path} is truncated or damaged: {cause}. Fetch or make it again.")
