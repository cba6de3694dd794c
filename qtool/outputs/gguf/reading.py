"""GGUF files as a checkpoint, with the source's names, shapes and order of rows."""

import math
import re
import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from qtool.common.errors import InputError, abridged, first_line
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.outputs.gguf.block_bytes import matrix_spec
from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.files import stored_bytes
from qtool.outputs.gguf.header import HeaderReader, value_of
from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.storage.checkpoint import DTYPES, Checkpoint, Spec, read_header

SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_BLOCKS_AT_ONCE = 1 << 14


class _Stored(NamedTuple):
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class GgufModel:
    """One file, or all the splits of one."""

    paths: list[Path]
    fields: Mapping[str, gguf.ReaderField]
    tensors: dict[str, _Stored]

    @classmethod
    def open(cls, path: Path) -> "GgufModel":
        split = SPLIT_NAME.fullmatch(path.name)
        numbers = range(1, int(split["count"]) + 1) if split else ()
        paths = [path.with_name(f"{split['stem']}-{n:05}-of-{split['count']}.gguf") for n in numbers if split] or [path]
        readers = [_reader(each) for each in paths]
        tensors = {
            t.name: _Stored(
                each, t.tensor_type.name, tuple(map(int, t.shape[::-1])), int(t.data_offset), int(t.n_bytes)
            )
            for each, reader in zip(paths, readers, strict=True)
            for t in reader.tensors
        }
        model = cls(paths, readers[0].fields, tensors)
        if (model.value("split.count") or 1) != len(paths):
            raise InputError(f"{path} is one of {model.value('split.count')} splits. Keep the numbers in their names.")
        return model

    def value(self, key: str) -> Any:
        return value_of(self.fields[key]) if key in self.fields else None

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture"))

    @property
    def mtp_layers(self) -> int:
        return self.value(f"{self.architecture}.nextn_predict_layers") or 0

    def whole_tensor(self, name: str) -> Tensor:
        """Reads one of the file's tensors as floats, in its stored shape."""
        shape = self.tensors[name].shape
        return decoded(*self.rows(name, math.prod(shape), 0, 1)).view(shape)

    def check_holds(self, places: Collection[TensorMapping], others: Collection[str]) -> None:
        """That it has these tensors in their shapes, and beside them at most the `others`."""
        wanted = {piece.name: piece.tensor_shape for place in places for piece in place.pieces}
        found = {name: tensor.shape for name, tensor in self.tensors.items() if name in wanted or name not in others}
        if disputed := [n for n in found | wanted if _without_ones(found.get(n)) != _without_ones(wanted.get(n))]:
            raise InputError(f"{self.paths[0]} and the model's config disagree about {abridged(disputed)}.")

    def kind(self, place: TensorMapping) -> str:
        return "+".join(dict.fromkeys(self.tensors[name].kind for name in place.names))

    def content(self, place: TensorMapping) -> list[tuple[str, Tensor]]:
        """The type and the bytes of each of its pieces."""
        return [self.rows(piece.name, place.columns, piece.start, piece.rows) for piece in place.pieces]

    def floats(self, place: TensorMapping) -> Tensor:
        """As the model has them."""
        return place.floats_from_file([decoded(*piece) for piece in self.content(place)])

    def rows(self, name: str, columns: int, start: int, count: int) -> tuple[str, Tensor]:
        tensor = self.tensors[name]
        row = stored_bytes(tensor.kind, columns)
        content = np.fromfile(tensor.path, np.uint8, count * row, offset=tensor.offset + start * row)
        return tensor.kind, torch.from_numpy(content)


@dataclass(frozen=True)
class TemplateFamily(Family):
    """A family as a GGUF file's own metadata describes it."""

    config: GgufModel

    @property
    def architecture(self) -> str:
        return self.config.architecture

    @property
    def experts(self) -> int:
        return self.config.value(f"{self.architecture}.expert_count") or 0

    def settings(self) -> Settings:
        prefix = f"{self.architecture}."
        fields = self.config.fields.items()
        return {key.removeprefix(prefix): value_of(field) for key, field in fields if key.startswith(prefix)}


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """The `packed` tensors come as they are stored. The rest are floats, decoded if need be."""

    model: GgufModel
    places: Mapping[str, TensorMapping]
    packed: Collection[str]
    further_files: Sequence[str]

    @classmethod
    def of(
        cls,
        folder: Path,
        model: GgufModel,
        places: Mapping[str, TensorMapping],
        packed: Collection[str],
        further_files: Sequence[str] = (),
    ) -> "GgufCheckpoint":
        """`folder` has the config. `places` and `packed` go by the source's names.

        Of the `further_files`, one in safetensors has the model's tensors that have no place in the GGUF.
        """
        specs = dict[str, Spec]()
        files = dict[str, str]()
        for file in (file for file in further_files if file.endswith(".safetensors")):
            specs |= read_header(folder / file)
            files |= dict.fromkeys(specs, file)
        for name, place in places.items():
            if name not in packed:
                # A model computes in the dtype of its floats, and a few matrices in fp16 must not decide that.
                specs[name] = Spec(torch.bfloat16 if model.kind(place) == "BF16" else torch.float32, place.shape)
            elif (kind := model.kind(place)) in GGML_TYPES:
                specs[name] = matrix_spec(kind, place.rows, place.columns)
            else:
                raise InputError(f"{model.paths[0]} and its config disagree about the tensors' types.")
            files[name] = _within(folder, model.tensors[place.names[0]].path)
        return cls(folder, specs, files, model, places, packed, further_files)

    @property
    def weight_files(self) -> list[str]:
        return [*(_within(self.folder, path) for path in self.model.paths), *self.further_files]

    def other_tensors(self) -> list[tuple[GgufModel, str]]:
        """Returns the tensors that are not graded, such as MTP layers and a vision tower, with their files."""
        placed = {name for place in self.places.values() for name in place.names}
        towers = [GgufModel.open(self.folder / file) for file in self.further_files if file.endswith(".gguf")]
        own = [(self.model, name) for name in self.model.tensors if name not in placed]
        return own + [(tower, name) for tower in towers for name in tower.tensors]

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        if name not in self.places:
            return super().read(name, index, mapped=mapped)
        spec = self.specs[name]
        place = self.places[name]
        if name in self.packed:
            tensor = place.rows_from_file([content.view(spec.dtype) for _, content in self.model.content(place)])
        else:
            tensor = self.model.floats(place).to(spec.dtype)
        return tensor if index is None else tensor[index]


def decoded(kind: str, content: Tensor) -> Tensor:
    """By the format's makers' own code. Plain floats keep their dtype."""
    if kind in DTYPES:
        return content.view(DTYPES[kind])
    width, size = gguf.GGML_QUANT_SIZES[own := gguf.GGMLQuantizationType[kind]]
    blocks = content.numpy().reshape(-1, size)
    values = np.empty((len(blocks), width), np.float32)
    try:
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):  # it makes several copies of all that it is given
            band = slice(start, start + _BLOCKS_AT_ONCE)
            values[band] = gguf.dequantize(blocks[band], own)
    except NotImplementedError as error:
        raise InputError(f"The gguf package cannot decode {kind}, so qtool cannot score it.") from error
    return torch.from_numpy(values).view(*content.shape[:-1], -1)


def _within(folder: Path, path: Path) -> str:
    return path.name if path.parent == folder else str(path.absolute())


def _reader(path: Path) -> gguf.GGUFReader:
    try:
        reader = HeaderReader(path)
    except (ValueError, LookupError, TypeError, OverflowError, MemoryError, FileNotFoundError, struct.error) as error:
        raise InputError(f"{path} is damaged or missing ({first_line(error)}). Fetch it again.") from error
    if reader.endianess == gguf.GGUFEndian.BIG:
        raise InputError(f"{path} is big-endian, and qtool reads little-endian files. Convert it without --bigendian.")
    return reader


def _without_ones(shape: tuple[int, ...] | None) -> list[int] | None:
    return None if shape is None else [size for size in shape if size != 1]
