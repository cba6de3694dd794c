"""Shards quantized embedding bags across processes, from a module or a folder."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from qtool.common.errors import InputError, abridged
from qtool.model.layers import Layer
from qtool.outputs.written import Written
from qtool.runtime.embedding import PackedEmbeddingBag, Pooling
from qtool.runtime.sharding import Catalog, ShardedBags, Table

_TORCHREC_ATTRIBUTE = "embedding_bags"


def shard_bags(
    bags: nn.Module | str | Path, group: Any = None, *, output: str = "float", mode: str | None = None
) -> ShardedBags:
    """Shards embedding bags over `group`, or the default process group. With neither, they stay unsharded.

    `bags` is an `nn.ModuleDict` of quantized bags, a quantized TorchRec collection, or a folder that `qtool quantize`
    wrote. A folder does not say how its tables pool: `mode` does, and is "sum" by default.
    """
    if output not in ("float", "int8"):
        raise InputError(f"`output` must be 'float' or 'int8', not {output!r}.")
    if mode is not None and (mode not in ("sum", "mean", "max") or not isinstance(bags, str | Path)):
        raise InputError("`mode` must be 'sum', 'mean' or 'max'. Give it only with a folder: modules have their own.")
    catalog = _in_folder(Path(bags), Pooling(mode or "sum")) if isinstance(bags, str | Path) else _in_module(bags)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return ShardedBags(catalog, group, output == "int8")


def _in_module(bags: Any) -> Catalog:
    holder = getattr(bags, _TORCHREC_ATTRIBUTE, bags)
    members: dict[str, Any] = dict(holder._modules) if isinstance(holder, nn.ModuleDict) else {}
    if not members:
        raise InputError("`bags` must be an nn.ModuleDict of bags, a TorchRec collection, or a folder, and not empty.")
    if others := [name for name, member in members.items() if not isinstance(member, PackedEmbeddingBag)]:
        raise InputError(f"Not quantized bags: {abridged(others)}. Use quantize_module(bags, 'embedding-int8') first.")
    return {
        name: (Table(bag.layer, bag.format, bag.pooling, bag.blank.dtype), partial(members.__getitem__, name))
        for name, bag in members.items()
    }


def _in_folder(folder: Path, pooling: Pooling) -> Catalog:
    written = Written.open(folder.expanduser())

    def read(stored: str, layer: Layer) -> PackedEmbeddingBag:
        return PackedEmbeddingBag(written.read_packed(stored), layer, torch.float32, None, pooling)

    catalog: Catalog = {}
    for stored, (layer, format) in written.packed.items():
        if layer.kind == "embedding":
            name = layer.name.removeprefix(f"{_TORCHREC_ATTRIBUTE}.")
            catalog[name] = Table(layer, format, pooling, torch.float32), partial(read, stored, layer)
    if not catalog:
        raise InputError(f"{folder} holds no quantized embedding table. Write it with --method embedding-int8.")
    return catalog
