"""Defines how a layout packs a quantized layer into stored tensors, and unpacks it again."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.serving import CacheRounding, InputRounding, RunTimeRounding
from qtool.numeric.format import FLOAT_DTYPES, Format, Quantized
from qtool.numeric.packed import Packed
from qtool.storage.checkpoint import Header, Spec

Parts = Callable[[str], Tensor]
"""A function that reads one of a layer's stored tensors by its suffix, such as "qweight"."""


@dataclass(frozen=True)
class Codec(ABC):
    dtype: torch.dtype = torch.float32
    """The dtype of the unquantized model."""
    codes_part: ClassVar[str]
    """The suffix of the stored tensor that holds the quantized codes in place of `weight`."""
    hides_scales: ClassVar[bool] = False
    """True if the layout stores scales inside the bytes of its codes, as GGUF does, and not in float tensors."""

    def stored(self, format: Format) -> Format:
        """Returns the number format with its scales in the dtype that this layout stores."""
        return replace(format, scale_dtype=self.dtype)

    @abstractmethod
    def specs(self, layer: Layer, format: Format) -> Header:
        """Returns the dtype and shape of each tensor that packing a layer will produce."""

    @abstractmethod
    def pack(self, quantized: Quantized) -> dict[str, Tensor]: ...

    @abstractmethod
    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized: ...

    def decoded(self, layer: Layer, format: Format, parts: Parts) -> Tensor:
        return self.unpack(layer, format, parts).decode()

    def packed(self, layer: Layer, format: Format, parts: Parts) -> Packed:
        return Packed.of(self.unpack(layer, format, parts))

    @property
    def can_stay_packed(self) -> bool:
        """True if layers can be read without dequantizing them. Some files can only be decoded to floats."""
        return True

    def float_specs(self, name: str, spec: Spec) -> Header:
        """Returns the name, dtype and shape under which an unquantized tensor is stored, or nothing to omit it."""
        return {name: spec}

    def accepts(self, part: str, expected: Spec, found: Spec) -> bool:
        """Returns whether a stored tensor has the expected shape and dtype. Any float dtype matches another."""
        both_float = expected.dtype in FLOAT_DTYPES and found.dtype in FLOAT_DTYPES
        return found.shape == expected.shape and (both_float or found.dtype == expected.dtype)

    @property
    def cache_specs(self) -> Header:
        """The names, dtypes and shapes of an attention module's KV cache scales."""
        return {}

    def pack_serving(self, rounding: RunTimeRounding) -> dict[str, Tensor]:
        """Returns the tensors that store a layer's input scales, which are among its `specs`, or KV cache scales."""
        return {}

    def unpack_serving(self, format: Format | None, parts: Parts) -> InputRounding | CacheRounding | None:
        """Reads the input quantization of a layer or, if `format` is None, an attention module's KV cache scales."""
        return None


def has_part(parts: Parts, part: str) -> bool:
    try:
        parts(part)
    except KeyError:
        return False
    return True
