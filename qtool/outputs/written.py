"""Reads a quantized folder back, from its config and its bytes alone."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any, Generic, TypeGuard

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from qtool.common.errors import InputError, abridged, first_line
from qtool.model.layers import Layer
from qtool.model.serving import CacheTypeRounding, RunTimeRounding
from qtool.model.structure.attention import caching_attention
from qtool.model.structure.outline import BARE_LAYERS_KEY, AnyOutline, Outline, bare_outline
from qtool.model.structure.skeleton import Skeleton, quantized_skeleton
from qtool.numeric.format import Format, Quantized
from qtool.numeric.packed import Packed
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.codec import Parts
from qtool.outputs.layout import KV_CACHE_KEY, Layout
from qtool.storage.checkpoint import CONFIG_FILE, Checkpoint, Spec, read_json
from qtool.storage.model_config import ModelConfig
from qtool.storage.side_files import REPORT_FILE


@dataclass(frozen=True)
class Written(Generic[AnyOutline]):
    checkpoint: Checkpoint
    layout: Layout
    outline: AnyOutline
    packed: dict[str, tuple[Layer, Format]]
    """The quantized layers and their formats, keyed by the stored name of the float weight that each replaces."""

    @classmethod
    def open(cls, folder: Path, *, trusted: bool = False, variant: str | None = None) -> "Written":
        """Opens a folder, by default its first variant. Raises unless the index, config and tensor headers agree."""
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give the output of `qtool quantize`.")
        model_config = ModelConfig.read(folder)
        settings = model_config.settings
        config = model_config.quantization
        if isinstance(of_mlx := settings.get("quantization"), dict):  # mlx-lm names no method
            config = {"quant_method": "mlx", **(config if isinstance(config, dict) else {}), **of_mlx}
        if not isinstance(config, dict) or str(config.get("quant_method")) not in LAYOUTS:
            raise InputError(f"{folder} is not quantized in a layout that qtool reads ({', '.join(LAYOUTS)}).")
        with _config_errors(folder, "its layout"):
            config = _of_variant(folder, config, variant)
            layout, checkpoint = LAYOUTS[config["quant_method"]].opened(folder, config)
            if unreadable := layout.unreadable(config):
                raise InputError(f"{folder} has {unreadable}, which qtool cannot reproduce. Use its own loader.")
        layout = replace(layout, cache_format=layout.cache_format_named(config.get(KV_CACHE_KEY)))
        outline, checkpoint = _outline(checkpoint, layout, settings, trusted)
        written = Written(checkpoint, layout, outline, {})
        for layer in outline.layers.values():
            name = outline.stored[layer.weight_key]
            if checkpoint.is_derived(name):  # cut from a float stack of experts
                continue
            with _config_errors(folder, name):
                if format := layout.described_format(config, layer, written._parts(name)):
                    written.packed[name] = layer, format
        if not written.packed:
            raise InputError(f"The quantization_config in {folder} applies to no layer. Fix it or fetch it again.")
        with _config_errors(folder, "the tensors"):
            written._check_headers()
        return written.with_serving() if has_model(written) else written

    @property
    def scheme(self) -> str:
        """A short name for the quantization: the layout's variant, or else the format of most layers."""
        return self.layout.variant or mode(str(format) for _, format in self.packed.values())

    @property
    def weight_bytes(self) -> int:
        return sum((self.checkpoint.folder / file).stat().st_size for file in self.checkpoint.weight_files)

    def quantized(self, name: str) -> Quantized:
        return self.layout.unpack(*self.packed[name], self._parts(name))

    def read_packed(self, name: str) -> Packed:
        layer, format = self.packed[name]
        return self.layout.packed(layer, format, self._parts(name)).with_its_own_scale_dtype()

    @property
    def float_names(self) -> list[str]:
        """The names of the stored tensors that belong to no quantized layer."""
        parts = self._expected_parts()
        return [name for name in self.checkpoint.specs if name not in parts]

    def weights(self, key: str) -> Tensor:
        """Reads one of the model's tensors, and dequantizes it if it is quantized."""
        name = self.outline.stored[key]
        if name not in self.packed:
            return self.checkpoint.read(name)
        layer, format = self.packed[name]
        return layer.oriented(self.layout.decoded(layer, format, self._parts(name))).contiguous()

    def _parts(self, name: str) -> Parts:
        return lambda part: self.checkpoint.read(part_name(name, part))

    def _expected_parts(self) -> dict[str, tuple[str, Spec]]:
        """Returns the suffix and spec of each tensor that quantized layers and KV cache scales need, by stored name."""
        holders = {name: self.layout.specs(*scheme) for name, scheme in self.packed.items()}
        holders |= dict.fromkeys(self.layout.cached_modules(self.outline).values(), self.layout.cache_specs)
        return {part_name(name, part): (part, spec) for name, specs in holders.items() for part, spec in specs.items()}

    def with_serving(self: "Written[Skeleton]") -> "Written[Skeleton]":
        """Returns a copy whose model quantizes activations and the KV cache at run time, as a server would."""
        unpack = self.layout.unpack_serving
        found = {layer.name: unpack(format, self._parts(name)) for name, (layer, format) in self.packed.items()}
        for module, name in self.layout.cached_modules(self.outline).items():
            found[module] = unpack(None, self._parts(name))
        serving: dict[str, RunTimeRounding] = {module: rounding for module, rounding in found.items() if rounding}
        if format := self.layout.cache_format:
            for name, attention in caching_attention(self.outline).items():
                serving[name] = CacheTypeRounding(format, self.layout.key_order(name, attention.head_dim))
        return replace(self, outline=replace(self.outline, serving=serving))

    def with_a_float_cache(self: "Written[Skeleton]") -> "Written[Skeleton]":
        """Returns a copy without llama.cpp's or mlx-lm's cache type, which would save no memory in transformers."""
        return replace(self, layout=replace(self.layout, cache_format=None)).with_serving()

    def _check_headers(self) -> None:
        found = self.checkpoint.specs
        faults = []
        expected = self._expected_parts()
        for key, shape in self.outline.shapes.items():
            if (name := self.outline.stored[key]) not in self.packed:
                expected[name] = "", Spec(torch.float32, shape)
        for name, (part, spec) in expected.items():
            if name not in found:
                faults.append(f"{name} is missing")
            elif not self.layout.accepts(part, spec, found[name]):
                faults.append(f"{name} is {found[name]}, not {spec}")
        if faults:
            raise InputError(f"The tensors in {self.checkpoint.folder} disagree with its config: {abridged(faults)}.")


def has_model(written: Written) -> TypeGuard[Written[Skeleton]]:
    """Returns whether a quantized folder holds a runnable model, and not the tensors of a bare weights file."""
    return isinstance(written.outline, Skeleton)


def _of_variant(folder: Path, config: dict[str, Any], variant: str | None) -> dict[str, Any]:
    """Returns the `quantization_config` with one variant's overrides applied."""
    known = config.get("variants") or {config.get("variant"): {}}
    if variant and variant not in known:
        raise InputError(f"{folder} has no {variant}. It has {', '.join(filter(None, known)) or 'just one model'}.")
    return config | known[variant] if variant else config


@contextmanager
def _config_errors(folder: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"The quantization_config in {folder} does not fit {what} ({cause}). Fix it.") from error


def _outline(
    checkpoint: Checkpoint, layout: Layout, settings: Mapping[str, Any], trusted: bool
) -> tuple[Outline, Checkpoint]:
    if BARE_LAYERS_KEY in settings:
        try:
            layers = TypeAdapter(dict[str, Layer]).validate_python(settings[BARE_LAYERS_KEY])
        except ValidationError as error:
            raise InputError(f"'{BARE_LAYERS_KEY}' in {checkpoint.folder / CONFIG_FILE} is damaged. Fix it.") from error
        return bare_outline(layers, ()), checkpoint
    options = {"as_causal": _is_causal_only(checkpoint.folder), "is_partial": layout.leaves_out_parts}
    return quantized_skeleton(checkpoint, layout.codes_part, trusted=trusted, **options)


def _is_causal_only(folder: Path) -> bool:
    """Returns whether qtool 0.1.0 wrote the folder. It loaded every source as a causal LM, whatever its config said."""
    with suppress(InputError, KeyError, TypeError):
        return read_json(folder / REPORT_FILE)["run"]["versions"]["qtool"] == "0.1.0"
    return False


def part_name(weight_name: str, part: str) -> str:
    """Returns the stored name of one of the tensors that replace a float weight."""
    return f"{weight_name.removesuffix('.weight')}.{part}"
