"""What a plan needs to know of a model, whether or not there is code to run it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from typing_extensions import TypeVar

from qtool.model.layers import Kind, Layer, qualified
from qtool.numeric.format import FLOAT_DTYPES, Format
from qtool.storage.checkpoint import Checkpoint, Header
from qtool.storage.read_ahead import read_ahead

BARE_LAYERS_KEY = "qtool_layers"
"""In the config of a quantized bare weights file: what no architecture is there to say."""


Weights = Callable[[str], Tensor]
"""Reads one tensor, by its name in the model."""


@dataclass(frozen=True)
class Outline:
    """By itself, a bare weights file. A `Skeleton` is one that has a model's code."""

    layers: dict[str, Layer]
    shapes: dict[str, tuple[int, ...]]
    """Of the parameters. The model's other tensors are buffers."""
    blocks: list[str]
    stored: dict[str, str]
    """The checkpoint's name for each of the model's tensors. Tied tensors share one."""
    duplicates: dict[str, str]
    """Tensors that the checkpoint holds although the config ties them, with the tensor that each is tied to."""

    @property
    def continues_text(self) -> bool:
        return False

    @property
    def text_only_names(self) -> dict[str, str]:
        return {}

    def loading_line(self, template: str, folder: str) -> str:
        return template.format(arguments=repr(folder))

    def output_config(self, source: Path) -> dict[str, Any]:
        """The config of a quantized copy, less its `quantization_config`."""
        return {BARE_LAYERS_KEY: {self.stored[layer.weight_key]: asdict(layer) for layer in self.layers.values()}}

    def split_by_expert(self, formats: Mapping[str, Format]) -> tuple[dict[str, Format], dict[str, Format]]:
        """The formats of the dense layers, and those of the experts' layers."""
        of_experts = {name: format for name, format in formats.items() if self.layers[name].expert}
        return {name: format for name, format in formats.items() if name not in of_experts}, of_experts

    def odd_expert(self, formats: Mapping[str, Format]) -> str | None:
        """An expert's layer whose format differs from that of the same layer in the module's other experts."""
        stacks: dict[tuple[str, str], Format | None] = {}
        for name, layer in self.layers.items():
            stack = layer.experts_module, name.rpartition(".")[2]
            if layer.expert and stacks.setdefault(stack, formats.get(name)) != formats.get(name):
                return name
        return None

    @cached_property
    def outer_keys(self) -> list[str]:
        """The tensors that belong to no block."""
        prefixes = tuple(block and f"{block}." for block in self.blocks)
        return [key for key in self.stored if not key.startswith(prefixes)]

    @cached_property
    def tied_keys(self) -> set[str]:
        """The tensors that share their stored name with another."""
        holders = Counter(self.stored.values())
        return {key for key, name in self.stored.items() if holders[name] > 1}

    def keys_of(self, module: str) -> list[str]:
        return list(self._keys_by_module.get(module, ()))

    @cached_property
    def _keys_by_module(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in self.stored:
            parts = key.split(".")
            for depth in range(len(parts) + 1):
                found.setdefault(".".join(parts[:depth]), []).append(key)
        return found

    def weights_in(self, checkpoint: Checkpoint) -> Weights:
        return CheckpointWeights(self, checkpoint)


@dataclass(frozen=True)
class CheckpointWeights:
    """Reads a model's tensors from a checkpoint, by their names in the model."""

    outline: Outline
    checkpoint: Checkpoint

    def __call__(self, key: str) -> Tensor:
        # Buffers may hold infinities on purpose, as masks do.
        read = self.checkpoint.read_finite if key in self.outline.shapes else self.checkpoint.read
        return read(self.outline.stored[key])

    def read_ahead(self, keys: Iterable[str]) -> None:
        read_ahead(self.checkpoint, [self.outline.stored[key] for key in keys])


AnyOutline = TypeVar("AnyOutline", bound=Outline, default=Any)
"""For what serves bare weights and models alike. Code that needs a model asks for a `Skeleton` in its place."""


def held_keys(stored: Mapping[str, str]) -> list[str]:
    """Of tied tensors only the first, which is the embedding and not the head."""
    first_keys = {name: key for key, name in reversed(list(stored.items()))}
    return [key for key, name in stored.items() if first_keys[name] == key]


def guess_layers(specs: Header, kind: Kind) -> dict[str, Layer]:
    """For a bare weights file, by stored name: each float matrix is a layer of `kind`, or linear if it has a bias."""
    layers = {}
    for name, spec in specs.items():
        is_parent = not name.endswith(".weight") and any(other.startswith(f"{name}.") for other in specs)
        if spec.dtype in FLOAT_DTYPES and len(spec.shape) == 2 and spec.nbytes and not is_parent:
            module = name.removesuffix(".weight")
            layers[name] = Layer(module, "linear" if qualified(module, "bias") in specs else kind, *spec.shape)
    return layers


def bare_outline(layers: dict[str, Layer], names: Iterable[str]) -> Outline:
    """A weights file with no config, given its layers by stored name and the names of all its tensors."""
    return Outline(
        layers={layer.name: layer for layer in layers.values()},
        shapes={layer.weight_key: (layer.rows, layer.columns) for layer in layers.values()},
        blocks=[],
        stored={layer.weight_key: name for name, layer in layers.items()}
        | {name: name for name in names if name not in layers},
        duplicates={},
    )
