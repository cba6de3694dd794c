"""Describes a model's layers and tensors for planning, whether or not there is code to run it."""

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
"""The config key that lists the layers of a quantized weights file that has no model architecture."""


Weights = Callable[[str], Tensor]
"""A function that reads one tensor, by its name in the model."""


@dataclass(frozen=True)
class Outline:
    """The layers and tensors of a checkpoint, without model code. The subclass `Skeleton` adds the code."""

    layers: dict[str, Layer]
    shapes: dict[str, tuple[int, ...]]
    """The shape of each parameter, by key. The model's other tensors are buffers."""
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
        """Returns the config for the quantized model, without its `quantization_config`."""
        return {BARE_LAYERS_KEY: {self.stored[layer.weight_key]: asdict(layer) for layer in self.layers.values()}}

    def split_by_expert(self, formats: Mapping[str, Format]) -> tuple[dict[str, Format], dict[str, Format]]:
        """Splits the layers' formats into those of dense layers and those of MoE experts."""
        of_experts = {name: format for name, format in formats.items() if self.layers[name].expert}
        return {name: format for name, format in formats.items() if name not in of_experts}, of_experts

    def odd_expert(self, formats: Mapping[str, Format]) -> str | None:
        """Returns an expert's layer whose format differs from that layer's in its sibling experts, or None."""
        stacks: dict[tuple[str, str], Format | None] = {}
        for name, layer in self.layers.items():
            stack = layer.experts_module, name.rpartition(".")[2]
            if layer.expert and stacks.setdefault(stack, formats.get(name)) != formats.get(name):
                return name
        return None

    @cached_property
    def outer_keys(self) -> list[str]:
        """Returns the keys of the tensors outside all blocks, such as the embedding and the final norm."""
        prefixes = tuple(block and f"{block}." for block in self.blocks)
        return [key for key in self.stored if not key.startswith(prefixes)]

    @cached_property
    def tied_keys(self) -> set[str]:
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

    def are_on_disk(self, keys: Iterable[str]) -> bool:
        """True if reading these tensors needs no download."""
        paths = {path for key in keys for path, _ in self.checkpoint.stored_places(self.outline.stored[key])}
        return all(path.exists() for path in paths)

    def read_ahead(self, keys: Iterable[str]) -> None:
        read_ahead(self.checkpoint, [self.outline.stored[key] for key in keys])


AnyOutline = TypeVar("AnyOutline", bound=Outline, default=Any)
"""A type variable for code that takes a model's description with or without its code (a `Skeleton`)."""


def held_keys(stored: Mapping[str, str]) -> list[str]:
    """Returns the model's keys with only the first of any tied tensors: the embedding, and not the head."""
    first_keys = {name: key for key, name in reversed(list(stored.items()))}
    return [key for key, name in stored.items() if first_keys[name] == key]


def guess_layers(specs: Header, kind: Kind) -> dict[str, Layer]:
    """Guesses the layers of a file with no config: each float matrix is of `kind`, or linear if it has a bias."""
    layers = {}
    for name, spec in specs.items():
        is_parent = not name.endswith(".weight") and any(other.startswith(f"{name}.") for other in specs)
        if spec.dtype in FLOAT_DTYPES and len(spec.shape) == 2 and spec.nbytes and not is_parent:
            module = name.removesuffix(".weight")
            layers[name] = Layer(module, "linear" if qualified(module, "bias") in specs else kind, *spec.shape)
    return layers


def bare_outline(layers: dict[str, Layer], names: Iterable[str]) -> Outline:
    """Describes a weights file with no config, from its layers (by stored name) and all its tensor names."""
    return Outline(
        layers={layer.name: layer for layer in layers.values()},
        shapes={layer.weight_key: (layer.rows, layer.columns) for layer in layers.values()},
        blocks=[],
        stored={layer.weight_key: name for name, layer in layers.items()}
        | {name: name for name in names if name not in layers},
        duplicates={},
    )
