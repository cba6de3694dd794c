"""GGUF files with their headers written, and a place for each of the source's tensors."""

import copy
import math
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from torch import Tensor

from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.storage.checkpoint import DTYPES, Header
from qtool.storage.shards import Shard

SPLIT_BYTES = 48 * 10**9
"""Just under the hub's limit for a file."""

_FLOAT_TYPES = {dtype: code for code, dtype in DTYPES.items()}
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_START = struct.Struct("<4sIQQ")
"""The magic, the version, and the counts of tensors and of metadata entries."""


class Contents(NamedTuple):
    metadata: gguf.GGUFWriter
    """With no tensors."""
    added_tensors: Mapping[str, Tensor]
    places: Mapping[str, TensorMapping]
    """By the source's name for a tensor, as are the `types`."""
    types: Mapping[str, str]
    """Of the quantized tensors."""
    copied_metadata: Sequence[bytes] = ()
    """Entries of another file, as they lie in it."""
    order: Sequence[str] = ()
    """Of the file's tensors. By default it is the model's."""


class _FileTensor(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    holds: list[str]
    """The source's tensors that have a piece in it."""

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.kind, math.prod(self.shape))


def stored_bytes(kind: str, values: int) -> int:
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return values // width * size


def gguf_files(stem: str, contents: Contents, specs: Header, limit: float | None) -> list[Shard]:
    """All the pieces of a source's tensor lie in one file."""
    tensors: dict[str, _FileTensor] = {}
    for name, spec in specs.items():
        kind = contents.types.get(name) or _FLOAT_TYPES[spec.dtype]
        for piece in contents.places[name].pieces:
            tensors.setdefault(piece.name, _FileTensor(kind, piece.tensor_shape, [])).holds.append(name)
    parts: list[dict[str, _FileTensor]] = [{}]
    filled = 0
    awaited = set[str]()
    for name in contents.order or tensors:
        if filled and not awaited and filled + tensors[name].nbytes > (limit or SPLIT_BYTES):
            parts.append({})
            filled = 0
        parts[-1][name] = tensors[name]
        filled = filled + tensors[name].nbytes
        awaited |= {other for held in tensors[name].holds for other in contents.places[held].names}
        awaited -= parts[-1].keys()
    shards = []
    for index, part in enumerate(parts):
        writer = _writer(contents, index, len(parts), tensors=len(tensors) + len(contents.added_tensors))
        file = f"{stem}.gguf" if len(parts) == 1 else f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"
        own = contents._replace(added_tensors={}, copied_metadata=()) if index else contents
        shards.append(_shard(file, writer, own, part))
    return shards


def _writer(contents: Contents, index: int, count: int, tensors: int) -> gguf.GGUFWriter:
    """The first file has the metadata, and each says which one it is."""
    writer = copy.copy(contents.metadata)
    writer.tensors = [{}]
    writer.kv_data = [dict(contents.metadata.kv_data[0]) if index == 0 else {}]
    if count > 1:
        writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_NO, index)
        writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, count)
        writer.add_int32(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, tensors)
    return writer


def _shard(file: str, writer: gguf.GGUFWriter, contents: Contents, tensors: Mapping[str, _FileTensor]) -> Shard:
    any_dtype = np.dtype(np.float32)  # the writer then takes a shape as it is given
    for name, added in contents.added_tensors.items():
        writer.add_tensor_info(name, added.shape, any_dtype, added.nbytes)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, any_dtype, tensor.nbytes, gguf.GGMLQuantizationType[tensor.kind])
    header = _head_of(writer, contents.copied_metadata)
    head = b"".join(map(_padded, [header, *(added.numpy().tobytes() for added in contents.added_tensors.values())]))
    starts = {}
    end = len(head)
    for name, tensor in tensors.items():
        starts[name] = end
        end = end + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    spans = {}
    conversions = {}
    for name, kind in {held: tensor.kind for tensor in tensors.values() for held in tensor.holds}.items():
        place = contents.places[name]
        row = stored_bytes(kind, place.columns)
        spans[name] = [(starts[piece.name] + piece.start * row, piece.rows * row) for piece in place.pieces]
        conversions[name] = place.rows_to_file if name in contents.types else place.floats_to_file
    return Shard(file, head, {name: own[0][0] for name, own in spans.items()}, end, conversions, spans)


def _head_of(writer: gguf.GGUFWriter, copied: Sequence[bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder, "head.gguf"))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        own = path.read_bytes()
    *start, entries = _START.unpack_from(own)
    return b"".join([_START.pack(*start, entries + len(copied)), *copied, own[_START.size :]])


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % _ALIGNMENT)
