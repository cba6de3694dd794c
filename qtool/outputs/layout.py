"""What every on-disk layout offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.model.float_parts import barred_layers
from qtool.model.layers import Layer
from qtool.model.outline import Outline
from qtool.model.serving import CacheRounding, InputRounding
from qtool.numeric.format import FLOAT_DTYPES, Format, Quantized
from qtool.numeric.packed import Packed
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.request import Request, Scope
from qtool.outputs.vllm import fused_layers
from qtool.storage.checkpoint import Checkpoint, Header, Spec, main_dtype
from qtool.storage.derived import Derivation
from qtool.storage.shards import Shard, lay_out, shard_index

Parts = Callable[[str], Tensor]
"""Reads one of a layer's stored tensors, by the name that follows the layer's own."""

PACKED, WIDENED = "stays packed", "is widened to float again, which saves no memory"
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
    in_memory: ClassVar[Mapping[str, str]] = {}
    """What becomes of the weights in each stock loader."""
    library_name: ClassVar[str | None] = "transformers"
    """For the card on the hub."""
    weight_suffix: ClassVar[str] = ".safetensors"
    hides_scales: ClassVar[bool] = False
    """Whether its scales lie among the bytes of its codes, and not in float tensors."""
    is_for_servers: ClassVar[bool] = False
    """Whether it holds input formats, servers' weight formats and a KV cache's scales."""
    leaves_out_parts: ClassVar[bool] = False
    """Whether it holds only what its loader runs, without towers and the like."""
    budgets_experts: ClassVar[bool] = False
    """Whether each stack of experts may have bits of its own."""
    budgets_channels: ClassVar[bool] = False
    """Whether a size budget may give a layer one scale for each output channel."""
    budget_tables: ClassVar[tuple[str, ...] | None] = None
    """The kinds of table that a size budget may pack too. None where the layout cannot mix bit widths at all."""

    @classmethod
    def scope(cls, request: Request) -> Scope:
        """It may refuse the request."""
        if not request.outline.has_code:
            return Scope(request.kinds, {})
        return Scope(
            request.kinds,
            barred_layers(request.outline.skeleton),
            fused_layers(request.outline.skeleton),
            request.ranks,
        )

    @classmethod
    def planned(cls, request: Request, formats: Mapping[str, Format]) -> tuple["Layout", dict[str, Format], list[str]]:
        """For writing: the layout, the formats that it takes in place of the recipe's, and notes for the user."""
        return cls(main_dtype(request.source.checkpoint.specs)), dict(formats), []

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple["Layout", Checkpoint]:
        """For reading a folder that has this `quantization_config`."""
        return cls(), Checkpoint.open(folder)

    @property
    def variant(self) -> str | None:
        """Which of the layout's variants this is, if it has some."""
        return None

    def budget_types(self, width: int) -> list[str] | None:
        """What a size budget chooses among for a layer with so many inputs. None is integers in the usual groups."""
        return None

    def stored(self, format: Format) -> Format:
        """The format with its scales in the dtype that this layout stores."""
        return replace(format, scale_dtype=self.dtype)

    def adapted(self, outline: Outline, formats: Mapping[str, Format]) -> tuple[dict[str, Format], list[str]]:
        """The nearest formats that this layout's loaders take, and notes on what was changed."""
        return dict(formats), []

    def runs_on(self, outline: Outline, formats: Mapping[str, Format]) -> dict[str, Loader]:
        """The programs that open the result."""
        return ({"transformers": OPENS} if self.loader_package else {}) | {"qtool": OPENS}

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        """For a layout whose loaders are programs: the line that runs these weight files, in each. Its own is first."""
        return {}

    def loading_template(self, outline: Outline, formats: Mapping[str, Format]) -> str:
        return self.loading_code

    @abstractmethod
    def objection(self, layer: Layer, format: Format) -> str | None:
        """Why this layout, or its loader, would get the layer wrong. Short groups are asked about apart."""

    def model_objection(self, outline: Outline, formats: Mapping[str, Format]) -> str | None:
        """Why its loader would get the model wrong, although the layout can hold each of its layers."""
        return None

    def installed_loader_fault(self, outline: Outline, formats: Mapping[str, Format]) -> str | None:
        """Why the libraries of this environment may fail on a folder that later versions open."""
        return None

    def loaded_bytes(self, outline: Outline, file_bytes: int) -> int:
        """What transformers holds once it has opened the folder."""
        return file_bytes

    def loader_options(self, outline: Outline, checkpoint: Checkpoint) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}

    def cautions(self, outline: Outline, formats: Mapping[str, Format]) -> list[str]:
        """What a user should know before they deploy the result."""
        return []

    @abstractmethod
    def specs(self, layer: Layer, format: Format) -> Header:
        """The tensors that `pack` will give."""

    def float_specs(self, name: str, spec: Spec) -> Header:
        """What becomes of a tensor that is not quantized."""
        return {name: spec}

    def further_tensors(self, outline: Outline, checkpoint: Checkpoint) -> dict[str, Derivation]:
        """Those that its loader needs beside the model's own, each made from the source's `checkpoint`."""
        return {}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        return lay_out(specs, limit)

    def index(self, specs: Header, limit: int | None) -> dict[str, Any] | None:
        """What tells a loader which file has which tensor, where it needs that."""
        return shard_index(specs, self.files(specs, limit))

    def accepts(self, part: str, expected: Spec, found: Spec) -> bool:
        """Whether a stored tensor is what `specs` calls for. Loaders cast floats as they please."""
        both_float = expected.dtype in FLOAT_DTYPES and found.dtype in FLOAT_DTYPES
        return found.shape == expected.shape and (both_float or found.dtype == expected.dtype)

    @abstractmethod
    def pack(self, quantized: Quantized) -> dict[str, Tensor]: ...

    def cached_modules(self, outline: Outline) -> dict[str, str]:
        """The attention modules whose cache has scales, each with its name in the checkpoint."""
        return {}

    @property
    def cache_specs(self) -> Header:
        """The tensors that each of those gets."""
        return {}

    def pack_serving(self, rounding: InputRounding | CacheRounding) -> dict[str, Tensor]:
        """The scales to store. Those for a layer's inputs are among its `specs`."""
        return {}

    def unpack_serving(self, format: Format | None, parts: Parts) -> InputRounding | CacheRounding | None:
        """For a layer in `format`, or with None for an attention module's cache."""
        return None

    @abstractmethod
    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized: ...

    def decoded(self, layer: Layer, format: Format, parts: Parts) -> Tensor:
        return self.unpack(layer, format, parts).decode()

    def packed(self, layer: Layer, format: Format, parts: Parts) -> Packed:
        return Packed.of(self.unpack(layer, format, parts))

    @abstractmethod
    def describe(self, formats: Mapping[str, Format], outline: Outline) -> dict[str, Any]:
        """The `quantization_config`, less its `quant_method`."""

    def config_additions(self, formats: Mapping[str, Format], outline: Outline) -> dict[str, Any]:
        """What its loader needs in the config, beside that."""
        return {}

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        """What another tool's `quantization_config` asks for that qtool would not reproduce."""
        return None

    @abstractmethod
    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        """The format that a `quantization_config` gives a layer; None for float."""


def float_linears(formats: Mapping[str, Format], outline: Outline) -> list[str]:
    """The layers that a loader must be told to leave alone, by every name that it may know them by."""
    names = [name for name, layer in outline.layers.items() if layer.kind != "embedding" and name not in formats]
    aliases = outline.text_only_names
    return list(dict.fromkeys([*names, *(aliases[name] for name in names if name in aliases)]))


def by_format(formats: Mapping[str, Format]) -> dict[Format, list[str]]:
    grouped: dict[Format, list[str]] = {}
    for name, format in formats.items():
        grouped.setdefault(format, []).append(name)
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
