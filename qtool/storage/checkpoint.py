"""Reads weight files: their headers at once, their tensors on demand."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qtool.common.errors import InputError, abridged, first_line
from qtool.common.validation import read_text
from qtool.numeric.format import FLOAT_DTYPES
from qtool.storage.pickled import is_pickled, pickled_tensors

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
INDEX_FILES = (INDEX_FILE, "pytorch_model.bin.index.json")
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", INDEX_FILES[1])
"""The names of a model's weights file or index, in the order that transformers looks for them."""
CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
JSON_LIMIT_BYTES = 128 << 20
_WORTH_MAPPING_BYTES = 4 << 20

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "U32": torch.uint32,
}  # fmt: skip
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


Header = dict[str, Spec]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    specs: Header
    files: dict[str, str]
    """The file that holds each tensor."""
    fetch: Callable[[str], None] | None = field(default=None, kw_only=True, compare=False)
    """A callback that is given a file's name before the file is read, and waits until it has been downloaded."""
    _found_finite: set[str] = field(default_factory=set, init=False, compare=False)
    """The tensors already checked for NaN. During generation a tensor is read again for every token."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        present = {path.name for path in folder.iterdir() if path.is_file()}
        return cls.from_headers(folder, present, lambda file: read_header(folder / file))

    @classmethod
    def from_headers(cls, folder: Path, present: Collection[str], header_of: Callable[[str], Header]) -> "Checkpoint":
        """Builds the checkpoint that a loader would find among the `present` files. Only the index must be on disk."""
        entry = entry_file(present)
        if not entry.endswith(".json"):
            return cls.of_one_file(folder / entry, header_of(entry))
        indexed = read_json(folder / entry).get("weight_map")
        if not isinstance(indexed, dict) or not all(isinstance(file, str) for file in indexed.values()):
            raise InputError(f"{folder / entry} has no usable 'weight_map'. Fetch the file again.")
        specs: Header = {}
        for file in sorted(set(indexed.values())):
            if file not in present:
                raise InputError(f"{entry} names {file}, which is not in the folder. Fetch the missing shard.")
            header = header_of(file)
            if misplaced := [name for name in header if indexed.get(name) != file]:
                raise InputError(f"{file} and its index disagree about {abridged(misplaced)}. Fetch both again.")
            specs |= header
        # An index may list a tied head that no shard holds. Whether the model lacks a tensor is checked later.
        return cls(folder, specs, {name: indexed[name] for name in specs})

    @classmethod
    def of_one_file(cls, path: Path, header: Header) -> "Checkpoint":
        return cls(path.parent, header, dict.fromkeys(header, path.name))

    @property
    def weight_files(self) -> list[str]:
        return sorted(set(self.files.values()))

    @property
    def stored_specs(self) -> Header:
        """The dtype and shape of each tensor as stored in the files, before any renaming or decoding."""
        return self.specs

    def is_derived(self, name: str) -> bool:
        return False

    def made_from(self, stored: str) -> list[str]:
        """Returns the names of this checkpoint's tensors that are made from one stored tensor."""
        return [stored]

    def stored_places(self, name: str) -> list[tuple[Path, str]]:
        """Returns the file and stored name of each tensor that reading `name` would touch."""
        return [(self.folder / self.files[name], name)]

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        """Reads a tensor, or one index of its first dimension. With `mapped` it avoids a copy, for brief use only."""
        if self.fetch:
            self.fetch(self.files[name])
        path = self.folder / self.files[name]
        if is_pickled(path):
            tensor = pickled_tensors(path)[name].detach()
            return (tensor if index is None else tensor[index]).clone(memory_format=torch.contiguous_format)
        if index is None and not (mapped and self.specs[name].nbytes >= _WORTH_MAPPING_BYTES):
            return self._opened(path).get_tensor(name)
        # Opened for each tensor: mapped pages count as this process's memory for as long as their mapping lives.
        with safe_open(path, "pt", backend="mmap") as file:
            return file.get_tensor(name) if index is None else file.get_slice(name)[index].clone()

    @cached_property
    def _opened(self) -> Callable[[Path], Any]:
        """Opens a safetensors file, with a cache: parsing the header costs far more than reading a small tensor."""
        return lru_cache(maxsize=4)(partial(safe_open, framework="pt", backend="pread"))

    def read_finite(self, name: str) -> Tensor:
        tensor = self.read(name, mapped=True)
        if name not in self._found_finite and not all_finite(tensor):
            raise InputError(
                f"Tensor {name} in {self.folder / self.files[name]} holds NaN or infinity. "
                "The checkpoint is damaged: fetch or save it again."
            )
        self._found_finite.add(name)
        return tensor


def all_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return not bool(((tensor.view(torch.uint8) & 0x7F) == 0x7F).any())
    if tensor.dtype not in (*FLOAT_DTYPES, torch.float64) or not tensor.numel():
        return True
    if math.isfinite(tensor.sum()):  # several times as fast as the extremes, but it may overflow
        return True
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


def is_a_mask(name: str) -> bool:
    """Returns whether a tensor is named like an attention mask, which in old checkpoints holds infinities by design."""
    return "mask" in name.rpartition(".")[2]


def main_dtype(specs: Header) -> torch.dtype:
    """Returns the float dtype that holds most of a checkpoint's bytes, or fp32 if it has no float tensors."""
    sizes = {dtype: sum(spec.nbytes for spec in specs.values() if spec.dtype == dtype) for dtype in FLOAT_DTYPES}
    return max(reversed(sizes), key=sizes.__getitem__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_header(path: Path) -> Header:
    with path.open("rb") as start:
        if start.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if is_pickled(path):
        tensors = pickled_tensors(path).items()
        return header_from({name: (DTYPE_CODES.get(t.dtype, str(t.dtype)), list(t.shape)) for name, t in tensors})
    try:
        with safe_open(path, "pt", backend="pread") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return header_from({name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()})
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short ({first_line(error)}). Fetch it again.") from error


def header_from(entries: Mapping[str, tuple[str, list[int]]]) -> Header:
    for name, (dtype, _) in entries.items():
        if dtype not in DTYPES:
            raise InputError(f"Tensor {name} is {dtype}, which qtool cannot read. Use a bf16, fp16 or fp32 checkpoint.")
    return {name: Spec(DTYPES[dtype], tuple(shape)) for name, (dtype, shape) in entries.items()}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, "file", JSON_LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Fix it or fetch it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Fix it or fetch it again.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def entry_file(present: Collection[str]) -> str:
    """Returns the weights file or shard index that a model is read from."""
    if usual := next((file for file in WEIGHT_FILES if file in present), None):
        return usual
    others = sorted(file for file in present if is_pickled(file) and "/" not in file and file != "training_args.bin")
    if len(others) != 1:
        rename = f"Rename the right one of {abridged(others)} to pytorch_model.bin."
        advice = rename if others else "Give a folder that `save_pretrained` wrote."
        raise InputError(f"Found neither {SINGLE_FILE} nor {INDEX_FILE}. {advice}")
    return others[0]
