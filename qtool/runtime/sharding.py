"""Shards quantized embedding bags, table by table, over the ranks of a process group."""

import weakref
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qtool.common.errors import InputError, QtoolError, suggestion
from qtool.model.layers import Layer
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Format
from qtool.numeric.packed import Packed
from qtool.numeric.tensor import QuantizedTensor
from qtool.runtime.embedding import Bags, PackedEmbeddingBag, Pooling

_INT8 = named_format("int8")


@dataclass(frozen=True)
class Table:
    """The description of an embedding table that every rank has, whether or not it holds the table."""

    layer: Layer
    format: Format
    pooling: Pooling
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in _blank(self.format, self.layer.rows, self.layer.columns).values())


Catalog = dict[str, tuple[Table, Callable[[], PackedEmbeddingBag]]]


class ShardedBags(nn.Module):
    """Pools sharded tables. Each rank passes the same `{table: (indices, offsets[, weights])}` and gets all results."""

    def __init__(self, catalog: Catalog, group: Any, as_int8: bool) -> None:
        super().__init__()
        # Held weakly: gloo's threads live as long as the group, and abort the process if they meet Python's exit.
        self._group = None if group is None else weakref.ref(group)
        self._as_int8 = as_int8
        self._rank, self._ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        if self._rank < 0:
            raise InputError("This process is not a member of `group`. Call shard_bags on its members only.")
        on_gpu = group is not None and dist.get_backend(group) == "nccl"
        self._wire = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._tables = {name: table for name, (table, _) in catalog.items()}
        self.placement = _balanced(self._tables, self._ranks)
        """The rank that holds each table."""
        self._own = [name for name in catalog if self.placement[name] == self._rank]
        held = [catalog[name][1]() for name in self._own]
        self.bags = nn.ModuleList(bag.to(self._wire) if on_gpu else bag for bag in held)

    @torch.no_grad()
    def forward(self, requests: Mapping[str, tuple[Tensor, ...]]) -> dict[str, Tensor | QuantizedTensor]:
        try:
            checked = self._checked(requests)
            parts = {name: self._pooled(name, bags) for name, bags in checked.items() if name in self._own}
        except Exception:
            self._agree(failed=True, signature=0)  # or the other ranks would wait for this one for ever
            raise
        counts = {name: len(bags.starts) for name, bags in checked.items()}
        self._agree(failed=False, signature=zlib.crc32(repr((counts, self._as_int8)).encode()))
        if self._ranks > 1:
            parts = self._gathered(parts, counts)
        return {name: self._result(name, parts[name]) for name in requests}

    def _checked(self, requests: Mapping[str, tuple[Tensor, ...]]) -> dict[str, Bags]:
        """Validates the lookups of all tables, held here or not, so that every rank raises the same error."""
        if not isinstance(requests, Mapping):
            raise InputError("Call the sharded module with a dict of `{table: (indices, offsets)}`.")
        for name, request in requests.items():
            if name not in self._tables:
                raise InputError(f"There is no table '{name}'.{suggestion(str(name), self._tables)}")
            if not isinstance(request, tuple | list) or len(request) not in (2, 3):
                raise InputError(f"Table '{name}' needs `(indices, offsets)` or `(indices, offsets, weights)`.")
        asked = {name: table for name, table in self._tables.items() if name in requests}
        return {name: table.pooling.bags(table.layer, *requests[name]) for name, table in asked.items()}

    def _pooled(self, name: str, bags: Bags) -> dict[str, Tensor]:
        bag: Any = self.bags[self._own.index(name)]
        bags = tree_map_only(Tensor, lambda each: each.to(bag.blank.device), bags)
        pooled = bag.pool(bags).to(self._tables[name].dtype)
        if not self._as_int8:
            return {"pooled": pooled}
        if not pooled.isfinite().all():
            raise InputError(f"Table '{name}' pools to NaN or infinity, which int8 cannot hold. Check the weights.")
        if not len(pooled):
            return Packed.empty(_INT8, 0, pooled.shape[1], pooled.device).parts
        return Packed.of(_INT8.quantize(pooled)).parts

    def _live_group(self) -> Any:
        if self._group and (group := self._group()) is not None:
            with suppress(ValueError):  # some of torch's modules keep a destroyed group alive
                dist.get_backend(group)
                return group
        raise InputError("The process group has been destroyed. Call shard_bags again with a new one.")

    def _agree(self, *, failed: bool, signature: int) -> None:
        if self._ranks == 1:
            return
        state = torch.tensor([self._rank + 1 if failed else 0, signature, -signature], device=self._wire)
        dist.all_reduce(state, dist.ReduceOp.MAX, self._live_group())
        culprit, highest, lowest = state.tolist()
        if culprit and not failed:
            raise QtoolError(f"Rank {culprit - 1} could not pool its tables. Its own error says why.")
        if highest != -lowest and not failed:
            raise InputError("The ranks asked for different tables or numbers of bags. Give every rank the same input.")

    def _gathered(self, own: dict[str, dict[str, Tensor]], counts: dict[str, int]) -> dict[str, dict[str, Tensor]]:
        """All-gathers the pooled outputs as raw bytes in one exchange, so that no value is summed or cast."""
        blanks = {(name, key): part for name in counts for key, part in self._blank_output(name, counts[name]).items()}
        sizes = [0] * self._ranks
        places = {}
        for (name, key), part in blanks.items():
            rank = self.placement[name]
            places[name, key] = slice(sizes[rank], sizes[rank] + part.nbytes)
            sizes[rank] += part.nbytes + -part.nbytes % 8  # aligned, so that the bytes can be viewed as any dtype
        received = torch.zeros(self._ranks + 1, max(*sizes, 8), dtype=torch.uint8, device=self._wire)
        for name, parts in own.items():
            for key, part in parts.items():
                received[-1, places[name, key]] = part.contiguous().flatten().view(torch.uint8).to(self._wire)
        dist.all_gather(list(received[:-1]), received[-1], self._live_group())
        whole: dict[str, dict[str, Tensor]] = {name: {} for name in counts}
        for (name, key), part in blanks.items():
            content = received[self.placement[name], places[name, key]]
            whole[name][key] = content.view(part.dtype).view(part.shape).clone()
        return whole

    def _blank_output(self, name: str, count: int) -> dict[str, Tensor]:
        table = self._tables[name]
        if self._as_int8:
            return _blank(_INT8, count, table.layer.columns)
        return {"pooled": torch.empty(count, table.layer.columns, dtype=table.dtype, device="meta")}

    def _result(self, name: str, parts: dict[str, Tensor]) -> Tensor | QuantizedTensor:
        if not self._as_int8:
            return parts["pooled"]
        table = self._tables[name]
        return QuantizedTensor(Packed(_INT8, table.layer.columns, parts), parts["codes"].shape, table.dtype)


def _blank(format: Format, rows: int, columns: int) -> dict[str, Tensor]:
    return Packed.empty(format, rows, columns, torch.device("meta")).parts


def _balanced(tables: dict[str, Table], ranks: int) -> dict[str, int]:
    """Assigns tables to ranks greedily: the largest first, each to the rank that holds the fewest bytes so far."""
    loads = [0] * ranks
    placement = {}
    for name in sorted(tables, key=lambda name: (-tables[name].nbytes, name)):
        placement[name] = loads.index(min(loads))
        loads[placement[name]] += tables[name].nbytes
    return placement
