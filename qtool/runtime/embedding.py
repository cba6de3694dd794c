"""Provides embeddings and embedding bags that stay packed. Row-wise formats use torch's FBGEMM kernels on a CPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.numeric.packed import Packed
from qtool.numeric.rowwise import Rowwise
from qtool.runtime.weight import PackedWeight, Parts

_INDEX_DTYPES = (torch.int32, torch.int64)


class PackedTable(PackedWeight):
    def __init__(self, packed: Packed, layer: Layer, dtype: torch.dtype, padding_idx: int | None) -> None:
        super().__init__(packed, layer, dtype)
        self.num_embeddings = layer.rows
        self.embedding_dim = layer.columns
        self.padding_idx = padding_idx

    def _arranged(self, parts: Parts) -> Parts:
        """Fuses each row's codes, scale and minimum into FBGEMM's layout, for a row-wise format on a CPU."""
        if not isinstance(self.format, Rowwise) or not self.blank.is_cpu:
            return parts
        grid = (parts[name].contiguous().view(torch.uint8) for name in self.format.grid_parts)
        return {"fused": torch.cat([parts["codes"], *grid], 1)}

    def _portable(self) -> Parts:
        if "fused" not in self._held:
            return super()._portable()
        fused = self.get_buffer("fused")
        dtype = self.format.scale_dtype
        codes, *grid = fused.split([fused.shape[1] - 2 * dtype.itemsize, dtype.itemsize, dtype.itemsize], 1)
        scales, minimums = (part.flatten().clone().view(dtype)[:, None] for part in grid)
        return {"codes": codes, "scales": scales, "minimums": minimums}

    def _rows(self, indices: Tensor) -> Tensor:
        if "fused" in self._held:
            return self._reduce(indices, torch.arange(len(indices), dtype=indices.dtype), None)
        return self.packed.decode(indices)

    def _reduce(self, indices: Tensor, starts: Tensor, weights: Tensor | None, mode: str = "sum") -> Tensor:
        if not len(indices):
            return self.blank.new_zeros(len(starts), self.embedding_dim, dtype=torch.float32)
        if "fused" not in self._held or mode == "max":
            places = torch.arange(len(indices), dtype=starts.dtype, device=starts.device)
            return functional.embedding_bag(places, self._rows(indices), starts, mode=mode, per_sample_weights=weights)
        width = "byte" if self.format.bits == 8 else "4bit"
        pool = getattr(torch.ops.quantized, f"embedding_bag_{width}_rowwise_offsets")
        sums = pool(self.get_buffer("fused"), indices.contiguous(), starts.contiguous(), per_sample_weights=weights)
        return sums[:, : self.embedding_dim]  # an odd width has a spare nibble


class PackedEmbedding(PackedTable):
    def forward(self, input: Tensor) -> Tensor:
        if self.blank.is_meta:
            return self.blank.new_empty(*input.shape, self.embedding_dim)
        check_indices(input, self.layer)
        return self._rows(input.flatten()).to(self.blank.dtype).reshape(*input.shape, self.embedding_dim)


class Bags(NamedTuple):
    """A validated embedding bag lookup: flat indices, the start of each bag, and fp32 per-sample weights."""

    indices: Tensor
    starts: Tensor
    weights: Tensor | None


@dataclass(frozen=True)
class Pooling:
    mode: str = "sum"
    include_last_offset: bool = False

    def bags(self, layer: Layer, input: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Bags:
        """Validates and flattens the arguments of an `nn.EmbeddingBag` call, since FBGEMM does not check them."""
        check_indices(input, layer)
        table = f"Table '{layer.name}'"
        if weights is not None:
            if self.mode != "sum":
                raise InputError(f"{table} pools by {self.mode}; per-sample weights need mode 'sum'.")
            if not isinstance(weights, Tensor) or weights.shape != input.shape:
                raise InputError(f"{table}: the per-sample weights must be a tensor of the indices' shape.")
            weights = weights.detach().flatten().float().contiguous()
        if input.dim() == 2 and offsets is None:
            starts = torch.arange(len(input), dtype=input.dtype, device=input.device) * input.shape[1]
            return Bags(input.flatten(), starts, weights)
        if not (isinstance(offsets, Tensor) and input.dim() == offsets.dim() == 1 and offsets.dtype in _INDEX_DTYPES):
            raise InputError(f"{table} takes 1-D indices with 1-D integer offsets, or 2-D indices with none.")
        if len(offsets) and (offsets[0] != 0 or offsets[-1] > len(input) or (offsets.diff() < 0).any()):
            raise InputError(f"{table}: offsets must start at 0, never fall, and not pass the {len(input)} indices.")
        end = len(input) if len(offsets) else 0
        if self.include_last_offset and len(offsets):
            end = int(offsets[-1])
            offsets = offsets[:-1]
        return Bags(input[:end], offsets.to(input.dtype), None if weights is None else weights[:end])


class PackedEmbeddingBag(PackedTable):
    def __init__(
        self, packed: Packed, layer: Layer, dtype: torch.dtype, padding_idx: int | None, pooling: Pooling
    ) -> None:
        super().__init__(packed, layer, dtype, padding_idx)
        self.pooling = pooling
        self.mode = pooling.mode
        self.include_last_offset = pooling.include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self.blank.is_meta:
            count = len(input) if offsets is None else len(offsets) - self.include_last_offset
            return self.blank.new_empty(count, self.embedding_dim)
        return self.pool(self.pooling.bags(self.layer, input, offsets, per_sample_weights))

    def pool(self, bags: Bags) -> Tensor:
        indices, starts, weights = bags
        if self.padding_idx is not None:
            kept = indices != self.padding_idx
            starts = functional.pad(kept.cumsum(0), (1, 0))[starts].to(indices.dtype)
            indices = indices[kept]
            weights = None if weights is None else weights[kept]
        pooled = self._reduce(indices, starts, weights, "max" if self.mode == "max" else "sum")
        if self.mode == "mean":  # FBGEMM accepts this mode, and returns the sum
            pooled = pooled / starts.diff(append=starts.new_full((1,), len(indices))).clamp(min=1)[:, None]
        return pooled.to(self.blank.dtype).contiguous()


def check_indices(indices: Tensor, layer: Layer) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in _INDEX_DTYPES:
        raise InputError(f"Table '{layer.name}' takes indices as an int32 or int64 tensor.")
    if indices.numel():
        low, high = (int(end) for end in indices.aminmax())
        if low < 0 or high >= layer.rows:
            index = low if low < 0 else high
            raise InputError(f"Index {index} is out of range for the {layer.rows} rows of table '{layer.name}'.")
