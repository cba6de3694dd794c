"""Defines the base class and helpers for reading a quantized checkpoint as a float one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.format import Format, Quantized
from qtool.numeric.minifloat import FP4
from qtool.storage.checkpoint import Checkpoint, Spec, main_dtype
from qtool.storage.derived import Derivation

ACTIVATION_PARTS = (
    ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale", ".input_scale_ub",
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale",
)  # fmt: skip
"""The suffixes of tensors for quantizing activations and the KV cache, which a float model does not use."""

Tensors = Mapping[str, Tensor]
"""One layer's stored tensors, by the part of the name that follows the layer's."""


class IntegerWeight(NamedTuple):
    """An unpacked integer matrix: codes [outputs, inputs], with scales and zero points [outputs, groups]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    g_idx: Tensor | None = None
    """The group of each input column. None means contiguous groups of equal size."""

    def dequantize(self) -> Tensor:
        codes = self.codes.float()
        if self.g_idx is not None:
            return (codes - self.zeros[:, self.g_idx]) * self.scales.float()[:, self.g_idx]
        groups = codes.unflatten(1, (self.scales.shape[1], -1))
        return ((groups - self.zeros[..., None]) * self.scales.float()[..., None]).flatten(1)

    def in_format(self, format: Format) -> Quantized:
        """Converts to qtool's own representation, which has no `g_idx`. The groups must be contiguous."""
        grid = {"scales": self.scales, "zeros": self.zeros}
        return Quantized(format, self.codes, {part: grid[part] for part in format.grid_parts})


@dataclass(frozen=True)
class Decoder(ABC):
    """Dequantizes one scheme, and refuses what it does not know exactly: as the baseline, a misread goes unnoticed."""

    checkpoint: Checkpoint
    """The quantized checkpoint as its files store it."""
    config: Mapping[str, Any]
    """The source's `quantization_config`, which may be empty."""

    scheme: ClassVar[str]
    """The scheme's name in messages. By default, in lower case it is also the `quant_method` that is decoded."""

    def applies(self) -> bool:
        """Returns whether this decoder reads the checkpoint, judged from the headers and the config alone."""
        return self.method == self.scheme.lower()

    @abstractmethod
    def decoded(self) -> Checkpoint:
        """Returns a float view of the checkpoint, whose tensors are computed as they are read. See `derived.derive`."""

    @property
    def method(self) -> str:
        return str(self.config.get("quant_method", "")).lower()

    @cached_property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the weights that were left unquantized."""
        return main_dtype({name: spec for name, spec in self.checkpoint.specs.items() if name.endswith(".weight")})

    def layers_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.checkpoint.specs if name.endswith(f".{part}")]

    def spec(self, name: str) -> Spec:
        if name not in self.checkpoint.specs:
            raise self.refusal(f"{name} is missing")
        return self.checkpoint.specs[name]

    def weight(
        self, prefix: str, parts: Iterable[str], shape: Iterable[int], dequantize: Callable[[Tensors], Tensor]
    ) -> Derivation:
        """Returns a float weight, computed on read, that replaces whichever tensors `prefix + part` are stored."""
        stored = {part: prefix + part for part in parts if prefix + part in self.checkpoint.specs}

        def compute() -> Tensor:
            tensors = {part: self.checkpoint.read(name) for part, name in stored.items()}
            return dequantize(tensors).to(self.float_dtype).contiguous()

        return Derivation(tuple(stored.values()), Spec(self.float_dtype, tuple(shape)), compute)

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"qtool cannot decode this {self.scheme} source exactly: {cause}. Start from the float checkpoint."
        )


def dequantize_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    return replace(FP4, group_size=codes.shape[1] // scales.shape[1]).decode(codes, {"scales": scales})


def scale_values(stored: Tensor) -> Tensor:
    """Returns stored scales as factors. A uint8 scale is an E8M0 exponent, as in the MX formats."""
    return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored
