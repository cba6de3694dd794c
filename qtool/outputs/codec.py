"""How a layout turns a rounded layer into stored tensors, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.model.serving import CacheRounding, InputRounding
from qtool.numeric.format import FLOAT_DTYPES, Format, Quantized
from qtool.numeric.packed import Packed
from qtool.storage.checkpoint import Header, Spec

Parts = Callable[[str], Tensor]
"""Reads one of a layer's stored tensors, by the name that follows the layer's own."""


@dataclass(frozen=True)
class Codec(ABC):
    dtype: torch.dtype = torch.float32
    """The float model's."""
    codes_part: ClassVar[str]
    """The tensor that takes the place of `weight`."""
    hides_scales: ClassVar[bool] = False
    """Whether its scales lie among the bytes of its codes, and not in float tensors."""

    def stored(self, format: Format) -> Format:
        """The format with its scales in the dtype that this layout stores."""
        return replace(format, scale_dtype=self.dtype)

    @abstractmethod
    def specs(self, layer: Layer, format: Format) -> Header:
        """The tensors that `pack` will give."""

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
        """Whether `packed` works. Some files can only be decoded."""
        return True

    def float_specs(self, name: str, spec: Spec) -> Header:
        """What becomes of a tensor that is not quantized."""
        return {name: spec}

    def accepts(self, part: str, expected: Spec, found: Spec) -> bool:
        """Whether a stored tensor is what `specs` calls for. Loaders cast floats as they please."""
        both_float = expected.dtype in FLOAT_DTYPES and found.dtype in FLOAT_DTYPES
        return found.shape == expected.shape and (both_float or found.dtype == expected.dtype)

    @property
    def cache_specs(self) -> Header:
        """The tensors that an attention module gets if its cache has scales."""
        return {}

    def pack_serving(self, rounding: InputRounding | CacheRounding) -> dict[str, Tensor]:
        """The scales to store. Those for a layer's inputs are among its `specs`."""
        return {}

    def unpack_serving(self, format: Format | None, parts: Parts) -> InputRounding | CacheRounding | None:
        """For a layer in `format`, or with None for an attention module's cache."""
        return None


def has_part(parts: Parts, part: str) -> bool:
    try:
        parts(part)
    except KeyError:
        return False
    return True
