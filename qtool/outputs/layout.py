"""What every on-disk layout offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.model.layers import Layer
from qtool.numeric.format import FLOAT_DTYPES, Format, Quantized
from qtool.numeric.packed import Packed
from qtool.storage.checkpoint import Checkpoint, Header, Spec
from qtool.storage.shards import Shard, lay_out

Parts = Callable[[str], Tensor]
"""Reads one of a layer's stored tensors, by the name that follows the layer's own."""

OWN_LOADING = "import qtool; model = qtool.load({arguments})"
STOCK_LOADING = "from transformers import {loader}; model = {loader}.from_pretrained({arguments})"


@dataclass(frozen=True)
class Layout(ABC):
    dtype: torch.dtype = torch.float32
    """The float model's."""

    name: ClassVar[str]
    """As `--format` and the config's `quant_method` spell it."""
    codes_part: ClassVar[str]
    """The tensor that takes the place of `weight`."""
    holds_short_groups: ClassVar[bool] = False
    loading_code: ClassVar[str] = STOCK_LOADING
    loader_package: ClassVar[str | None]
    """What transformers imports to open this layout; None where it cannot."""
    running_command: ClassVar[str | None] = None
    """For a layout whose own loader is a program."""

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple["Layout", Checkpoint]:
        """For reading a folder that has this `quantization_config`."""
        return cls(), Checkpoint.open(folder)

    def stored(self, number: Format) -> Format:
        """The format with its scales in the dtype that this layout stores."""
        return replace(number, scale_dtype=self.dtype)

    def adapted(self, layer: Layer, number: Format) -> Format:
        """The nearest format to `number` that this layout's loader takes for the layer."""
        return number

    @abstractmethod
    def objection(self, layer: Layer, number: Format) -> str | None:
        """Why this layout, or its loader, would get the layer wrong. Short groups are asked about apart."""

    def model_objection(self, formats: Mapping[str, Format], model_type: str) -> str | None:
        return None

    def cautions(self, formats: Mapping[str, Format]) -> list[str]:
        """What a user should know before they deploy the result."""
        return []

    @abstractmethod
    def specs(self, layer: Layer, number: Format) -> Header:
        """The tensors that `pack` will give."""

    def float_specs(self, name: str, spec: Spec) -> Header:
        """What becomes of a tensor that is not quantized."""
        return {name: spec}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        return lay_out(specs, limit)

    def accepts(self, part: str, expected: Spec, found: Spec) -> bool:
        """Whether a stored tensor is what `specs` calls for. Loaders cast floats as they please."""
        both_float = expected.dtype in FLOAT_DTYPES and found.dtype in FLOAT_DTYPES
        return found.shape == expected.shape and (both_float or found.dtype == expected.dtype)

    @abstractmethod
    def pack(self, quantized: Quantized) -> dict[str, Tensor]: ...

    @abstractmethod
    def unpack(self, layer: Layer, number: Format, parts: Parts) -> Quantized: ...

    def decoded(self, layer: Layer, number: Format, parts: Parts) -> Tensor:
        return self.unpack(layer, number, parts).decode()

    def packed(self, layer: Layer, number: Format, parts: Parts) -> Packed:
        return Packed.of(self.unpack(layer, number, parts))

    @abstractmethod
    def describe(self, formats: Mapping[str, Format], layers: Mapping[str, Layer]) -> dict[str, Any]:
        """The `quantization_config`, less its `quant_method`."""

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        """What another tool's `quantization_config` asks for that qtool would not reproduce."""
        return None

    @abstractmethod
    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        """The format that a `quantization_config` gives a layer; None for float."""


def float_linears(formats: Mapping[str, Format], layers: Mapping[str, Layer]) -> list[str]:
    """The layers that a loader must be told to leave alone."""
    return [name for name, layer in layers.items() if layer.kind != "embedding" and name not in formats]


def by_format(formats: Mapping[str, Format]) -> dict[Format, list[str]]:
    grouped: dict[Format, list[str]] = {}
    for name, number in formats.items():
        grouped.setdefault(number, []).append(name)
    return grouped


def is_left_float(layer: Layer, listed: Collection[str] | None, parts: Parts, telltale: str) -> bool:
    """By a config's list of names. Other tools list parts of names, or trust the loader to leave the head alone."""
    if layer.kind == "embedding" or layer.name in (listed or ()):
        return True
    if layer.kind != "head" and not any(entry in layer.name for entry in listed or ()):
        return False
    try:
        parts(telltale)
    except KeyError:
        return True
    return False
