"""GGUF files with their headers written, and a place for each of the source's tensors."""

import copy
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from torch import Tensor

from qtool.common.errors import InputError
from qtool.outputs.gguf.place import Place
from qtool.storage.checkpoint import DTYPES, Header
from qtool.storage.shards import Shard

SPLIT_BYTES = 48 * 10**9
"""Just under the hub's limit for a file. Ollama opens no split model, so nothing smaller is split unasked."""

_FLOAT_TYPES = {dtype: code for code, dtype in DTYPES.items()}
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


class Contents(NamedTuple):
    metadata: gguf.GGUFWriter
    """With no tensors."""
    added_tensors: Mapping[str, Tensor]
    places: Mapping[str, Place]
    """By the source's name for a tensor, as are the `types`."""
    types: Mapping[str, str]
    """Of the quantized tensors."""


def gguf_files(stem: str, contents: Contents, specs: Header, limit: int | None) -> list[Shard]:
    """A stack of experts lies whole in one file, as do the two halves of a fused matrix."""
    runs: dict[tuple[str, ...], list[str]] = {}
    for name in specs:
        runs.setdefault(contents.places[name].names, []).append(name)
    parts: list[list[list[str]]] = [[]]
    filled = 0
    for run in runs.values():
        nbytes = sum(specs[name].nbytes for name in run)
        if filled and filled + nbytes > (limit or SPLIT_BYTES):
            parts.append([])
            filled = 0
        parts[-1].append(sorted(run, key=lambda name: contents.places[name].expert or 0))
        filled += nbytes
    shards = []
    for index, part in enumerate(parts):
        writer = _writer(contents, index, len(parts), tensors=sum(map(len, runs)) + len(contents.added_tensors))
        file = f"{stem}.gguf" if len(parts) == 1 else f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"
        shards.append(
            _shard(file, writer, contents if index == 0 else contents._replace(added_tensors={}), part, specs)
        )
    return shards


def _writer(contents: Contents, index: int, count: int, tensors: int) -> gguf.GGUFWriter:
    """The first file has the metadata, and each says which one it is."""
    writer = copy.copy(contents.metadata)
    writer.tensors, writer.kv_data = [{}], [dict(contents.metadata.kv_data[0]) if index == 0 else {}]
    if count > 1:
        writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_NO, index)
        writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, count)
        writer.add_int32(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, tensors)
    return writer


def _shard(file: str, writer: gguf.GGUFWriter, contents: Contents, runs: list[list[str]], specs: Header) -> Shard:
    any_dtype = np.dtype(np.float32)  # the writer then takes a shape as it is given
    for name, tensor in contents.added_tensors.items():
        writer.add_tensor_info(name, tensor.shape, any_dtype, tensor.nbytes)
    for run in runs:
        place, spec = contents.places[run[0]], specs[run[0]]
        kind = gguf.GGMLQuantizationType[contents.types.get(run[0]) or _FLOAT_TYPES[spec.dtype]]
        shape = place.piece_shape if place.expert is None else (len(run), *place.piece_shape)
        nbytes = len(run) * spec.nbytes // len(place.names)
        if len(place.names) > 1 and nbytes % _ALIGNMENT:
            raise InputError(
                f"GGUF cannot align the halves of {run[0]}, which has {math.prod(shape[:-1])} rows in each."
            )
        for name in place.names:
            writer.add_tensor_info(name, shape, any_dtype, nbytes, kind)
    head = b"".join(map(_padded, [_head_of(writer), *(t.numpy().tobytes() for t in contents.added_tensors.values())]))
    offsets, conversions, end = {}, {}, len(head)
    for run in runs:
        for name in run:
            offsets[name], end, place = end, end + specs[name].nbytes, contents.places[name]
            conversions[name] = place.rows_to_file if name in contents.types else place.floats_to_file
        end += -end % _ALIGNMENT
    return Shard(file, head, offsets, end, conversions)


def _head_of(writer: gguf.GGUFWriter) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder, "head.gguf"))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % _ALIGNMENT)
