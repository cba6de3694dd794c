"""An on-disk layout: a codec for tensors, a container of files, and the rules of its loaders."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.structure.outline import AnyOutline, Outline
from qtool.numeric.format import Format
from qtool.outputs.codec import Codec, Parts, has_part
from qtool.outputs.container import Container
from qtool.outputs.loader_rules import LoaderRules
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint, main_dtype


@dataclass(frozen=True)
class Layout(Codec, Container[AnyOutline], LoaderRules[AnyOutline]):
    name: ClassVar[str]
    """As `--format` and the config's `quant_method` spell it."""

    @classmethod
    def planned(
        cls, request: Request[AnyOutline], formats: Mapping[str, Format]
    ) -> tuple["Layout", dict[str, Format], list[str]]:
        """For writing: the layout, the formats that it takes in place of the recipe's, and notes for the user."""
        return cls(main_dtype(request.source.checkpoint.specs)), dict(formats), []

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple["Layout", Checkpoint]:
        """For reading a folder that has this `quantization_config`."""
        return cls(), Checkpoint.open(folder)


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


def refuse_act_order(layer: Layer, format: Format, parts: Parts, part: str) -> None:
    """Raises if the layer stores a `g_idx`, named `part`, that is neither unset (-1) nor the contiguous one."""
    contiguous = torch.arange(layer.columns) // format.group_width(layer.columns)
    if has_part(parts, part) and (parts(part) != -1).any() and not torch.equal(parts(part).long(), contiguous):
        raise InputError(
            f"{layer.name} has groups in act-order (g_idx), which qtool cannot run. Use the layout's own loader."
        )


def is_left_float(layer: Layer, listed: Collection[str] | None, parts: Parts, packed_part: str) -> bool:
    """By a config's list of names. Other tools list parts of names, or trust the loader to leave the head alone."""
    if layer.kind == "embedding" or layer.name in (listed or ()):
        return True
    may_be_float = layer.kind == "head" or any(entry in layer.name for entry in listed or ())
    return may_be_float and not has_part(parts, packed_part)
