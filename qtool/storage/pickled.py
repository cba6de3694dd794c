"""Reads torch's pickled weight files. Only tensors are taken from them: no code in a pickle is ever run."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from torch import Tensor

from qtool.common.errors import InputError, abridged, first_line, machine_faults

SUFFIXES = (".bin", ".pt", ".pth")
_WRAPPERS = ("state_dict", "model_state_dict", "model")
"""The keys under which training scripts save the weights, beside the optimizer's state."""


def is_pickled(file: str | Path) -> bool:
    return Path(file).suffix.lower() in SUFFIXES


def pickled_tensors(path: Path) -> Mapping[str, Tensor]:
    """Returns the tensors of a torch pickle, memory-mapped where possible. The caller must copy any that it keeps."""
    return _load(path, mapped=True) if is_zipfile(path) else _load_whole(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _load_whole(path: Path, modified: int) -> Mapping[str, Tensor]:
    """Loads and caches a file in the format from before torch 1.6, which cannot be memory-mapped."""
    return _load(path, mapped=False)


def _load(path: Path, *, mapped: bool) -> Mapping[str, Tensor]:
    with machine_faults():
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except UnpicklingError as error:
            raise InputError(
                f"{path} is damaged, or holds Python objects, which qtool does not unpickle. "
                "Save its `state_dict()` alone, or as safetensors."
            ) from error
        except (RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
            raise InputError(f"{path} is damaged or cut short ({first_line(error)}). Fetch it again.") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not named tensors. Save a `state_dict()`.")
    tensors = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    dense = {key for key, value in tensors.items() if isinstance(value, Tensor) and value.layout == torch.strided}
    if odd := [str(key) for key in tensors if key not in dense or not isinstance(key, str)]:
        raise InputError(f"{path} holds more than named tensors: {abridged(odd)}. Save a `state_dict()` alone.")
    return tensors
