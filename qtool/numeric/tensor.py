"""Quantizes any tensor in groups along its last dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.catalog import named_format
from qtool.numeric.format import FLOAT_DTYPES
from qtool.numeric.integer import Integer
from qtool.numeric.packed import Packed
from qtool.numeric.rowwise import Rowwise


@dataclass(frozen=True, repr=False)
class QuantizedTensor:
    _packed: Packed
    shape: torch.Size
    dtype: torch.dtype

    @property
    def codes(self) -> Tensor:
        """Returns the codes as uint8 [..., ceil(last * bits / 8)], packed along the last dimension, low bits first."""
        return self._part("codes")

    @property
    def scales(self) -> Tensor:
        """Returns the scale of each group, as [..., groups]."""
        return self._part("scales")

    @property
    def zeros(self) -> Tensor | None:
        """Returns the zero points of an asymmetric integer format, packed like the codes, and otherwise None."""
        return self._part("zeros") if "zeros" in self._packed.parts else None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._packed.parts.values())

    def dequantize(self, rows: Sequence[int] | Tensor | slice | None = None) -> Tensor:
        """Returns the values in their original dtype. `rows` selects what to decode along the first dimension."""
        if rows is None:
            return self._decode(slice(None), self.shape)
        chosen = self._checked(rows)
        if len(self.shape) == 1:
            return self.dequantize()[chosen]
        inner = math.prod(self.shape[1:-1])
        matrix_rows = (chosen[:, None] * inner + torch.arange(inner, device=chosen.device)).flatten()
        return self._decode(matrix_rows, (len(chosen), *self.shape[1:]))

    def _decode(self, rows: Tensor | slice, shape: Sequence[int]) -> Tensor:
        if self.codes.is_meta or not math.prod(shape):
            return torch.empty(tuple(shape), dtype=self.dtype, device=self.codes.device)
        largest = torch.finfo(self.dtype).max  # a grid may reach a little past its greatest value
        return self._packed.decode(rows).clamp_(-largest, largest).to(self.dtype).reshape(tuple(shape))

    def _checked(self, rows: Sequence[int] | Tensor | slice) -> Tensor:
        if not self.shape:
            raise InputError("A scalar has no rows. Call dequantize() without `rows`.")
        count = self.shape[0]
        chosen = torch.as_tensor(range(count)[rows] if isinstance(rows, slice) else rows).flatten()
        if chosen.numel() and (chosen.is_floating_point() or chosen.dtype == torch.bool):
            raise InputError("`rows` must be integers.")
        chosen = chosen.long()
        if (outside := chosen[(chosen < -count) | (chosen >= count)]).numel():
            raise InputError(f"`rows` asks for row {int(outside[0])} of {count}. Use an index below {count}.")
        return chosen.where(chosen >= 0, chosen + count).to(self.codes.device)

    def _part(self, name: str) -> Tensor:
        part = self._packed.parts[name]
        return part.view(*self.shape[:-1], part.shape[1])

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._packed.format}, shape={list(self.shape)}, nbytes={self.nbytes})"


def quantize_tensor(
    tensor: Tensor, format: str = "fp8", group_size: int | None = 128, *, symmetric: bool = False
) -> QuantizedTensor:
    """Quantizes a tensor by RTN, with an fp32 scale for each group. `group_size=None` makes each row one group."""
    check_floats(tensor, "tensor")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise InputError(f"`group_size` must be a positive integer or None, not {group_size!r}.")
    name = str(format).strip().lower()
    if symmetric and not isinstance(named_format(name), Integer):
        raise InputError(f"`symmetric` is for integers, not {name}.")
    if isinstance(named_format(name), Rowwise):
        raise InputError(f"{name} is for embedding tables; use quantize_module. For a tensor, use int8 or int4.")
    if named_format(name).is_for_servers:
        raise InputError(f"{name} is for whole checkpoints; use quantize. For a tensor, use fp8, fp6 or int4.")
    chosen = named_format(name, group_size=group_size, **({"symmetric": True} if symmetric else {}))
    rows = math.prod(tensor.shape[:-1])
    columns = math.prod(tensor.shape[-1:])
    if tensor.is_meta or not tensor.numel():
        packed = Packed.empty(chosen, rows, columns, tensor.device)
    else:
        packed = Packed.of(chosen.quantize(tensor.detach().reshape(rows, columns)))
    return QuantizedTensor(packed, tensor.shape, tensor.dtype)


def check_floats(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        kind = getattr(tensor, "layout", type(tensor).__name__)
        raise InputError(f"`{name}` must be a dense torch.Tensor, not {kind}.")
    if tensor.dtype not in FLOAT_DTYPES:
        raise InputError(f"`{name}` is {tensor.dtype}. Convert it to bfloat16, float16 or float32.")
    if not tensor.is_meta and tensor.numel() and not all(math.isfinite(end) for end in tensor.detach().aminmax()):
        fault = "NaN" if bool(tensor.isnan().any()) else "inf"
        place = (~tensor.isfinite()).nonzero()[0].tolist()
        raise InputError(f"`{name}` holds {fault} (first non-finite value at {place}). Replace such values first.")
