"""Defines an on-disk layout: a codec for tensors, a container of files, and the rules of its loaders."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.structure.attention import cache_objection
from qtool.model.structure.outline import AnyOutline, Outline
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.cache_formats import CacheFormat
from qtool.numeric.format import Format
from qtool.outputs.codec import Codec, Parts, has_part
from qtool.outputs.container import Container
from qtool.outputs.loader_rules import LoaderRules
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint, main_dtype

KV_CACHE_KEY = "kv_cache_type"
"""The key of a `quantization_config` that names a quantized KV cache type."""

Planned = tuple["Layout", dict[str, Format], list[str]]


@dataclass(frozen=True)
class Layout(Codec, Container[AnyOutline], LoaderRules[AnyOutline]):
    name: ClassVar[str]
    """The layout's name in `--format` and in a config's `quant_method`."""
    cache_formats: ClassVar[tuple[CacheFormat, ...]] = ()
    """The quantized KV cache types that the layout's main loader has."""
    cache_format: CacheFormat | None = field(default=None, kw_only=True)
    """The one that the model is to run with, or None for a float cache."""

    @classmethod
    def planned(cls, request: Request[AnyOutline], formats: Mapping[str, Format]) -> Planned:
        """Sets up a layout for writing. Returns it, the formats that it uses in place of the recipe's, and notes."""
        return cls(main_dtype(request.source.checkpoint.specs)), dict(formats), []

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple["Layout", Checkpoint]:
        """Opens a folder that has this `quantization_config`, and returns its layout and its tensors."""
        return cls(), Checkpoint.open(folder)

    @property
    def kv_cache_name(self) -> str:
        return self.cache_format.name if self.cache_format else "f16"

    def cache_format_named(self, name: object) -> CacheFormat | None:
        return next((format for format in self.cache_formats if format.name == name), None)

    def cache_objection(self, skeleton: Skeleton, format: CacheFormat) -> str | None:
        """Returns why the model cannot run, or be evaluated, with one of `cache_formats`, or None."""
        return cache_objection(skeleton, format)

    def key_order(self, attention: str, head_size: int) -> Tensor | None:
        """Returns the order in which the loader has the key channels of this module's heads, if it changes that."""
        return None


def float_linears(formats: Mapping[str, Format], outline: Outline) -> list[str]:
    """Lists the unquantized linear layers, under every name that a loader may know them by."""
    names = [name for name, layer in outline.layers.items() if layer.kind != "embedding" and name not in formats]
    aliases = outline.text_only_names
    return list(dict.fromkeys([*names, *(aliases[name] for name in names if name in aliases)]))


def by_format(formats: Mapping[str, Format]) -> dict[Format, list[str]]:
    grouped: dict[Format, list[str]] = {}
    for name, format in formats.items():
        grouped.setdefault(format, []).append(name)
    return grouped


def refuse_act_order(layer: Layer, format: Format, parts: Parts, part: str) -> None:
    """Raises if the layer stores a `g_idx`, named `part`, that is neither unset (-1) nor the contiguous one."""
    contiguous = torch.arange(layer.columns) // format.group_width(layer.columns)
    if has_part(parts, part) and (parts(part) != -1).any() and not torch.equal(parts(part).long(), contiguous):
        raise InputError(
            f"{layer.name} has groups in act-order (g_idx), which qtool cannot run. Use the layout's own loader."
        )


def is_left_float(layer: Layer, listed: Collection[str] | None, parts: Parts, packed_part: str) -> bool:
    """Returns whether a config's skip list leaves a layer float. Other tools list substrings, or omit the head."""
    if layer.kind == "embedding" or layer.name in (listed or ()):
        return True
    may_be_float = layer.kind == "head" or any(entry in layer.name for entry in listed or ())
    return may_be_float and not has_part(parts, packed_part)
