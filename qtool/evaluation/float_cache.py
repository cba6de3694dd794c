"""Keeps the float model's side of an evaluation in the measurement cache, for later runs."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from qtool.model.streaming.stream import Batch
from qtool.storage.cache import cache_key, fetch, keep
from qtool.storage.source import Source


@dataclass(frozen=True)
class FloatCache:
    """Stores tensors and JSON values, nested in lists, tuples and dicts, as safetensors files."""

    scope: tuple[object, ...]
    """JSON values that describe everything the stored value depends on."""

    @classmethod
    def of(cls, source: Source, device: torch.device) -> Self:
        versions = torch.__version__, transformers.__version__
        return cls(("evaluation", source.identity, sorted(source.checkpoint.weight_files), device.type, versions))

    def narrowed(self, *parts: object) -> "FloatCache":
        """Returns the cache of a value that also depends on these JSON values."""
        return FloatCache((*self.scope, *parts))

    def get(self) -> Any:
        """Returns the stored value, or None if there is none."""
        return self._with_a_file(self._read)

    def put(self, value: Any) -> None:
        leaves, nest = tree_flatten(value)
        tensors = {str(index): leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def write(file: Path) -> None:
            dense = {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
            save_file(dense, file, {"nest": treespec_dumps(nest), "others": json.dumps(others)})
            keep(cache_key(*self.scope), file)

        self._with_a_file(write)

    def _read(self, file: Path) -> Any:
        if not fetch(cache_key(*self.scope), file):
            return None
        with safe_open(file, "pt") as stored:
            described = stored.metadata()
            leaves = json.loads(described["others"])
            for name in stored.keys():  # noqa: SIM118
                leaves[int(name)] = stored.get_tensor(name).clone()  # the file is about to go
        return tree_unflatten(leaves, treespec_loads(described["nest"]))

    @staticmethod
    def _with_a_file(use: Callable[[Path], Any]) -> Any:
        """Calls `use` with a temporary path. A full disk only costs the reuse."""
        with suppress(OSError, SafetensorError), tempfile.TemporaryDirectory() as folder:
            return use(Path(folder, "value"))
        return None


def batch_identity(batch: Batch) -> object:
    """Returns JSON values that tell any two batches apart."""
    return [(name, part.shape, hashlib.sha256(part.numpy().tobytes()).hexdigest()) for name, part in batch.items()]
