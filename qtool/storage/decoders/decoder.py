"""What every kind of stored source offers: a view of it as a float checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.storage.checkpoint import Checkpoint, Spec, main_dtype
from qtool.storage.derived import Derivation

ACTIVATION_PARTS = (
    ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale", ".input_scale_ub",
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale",
)  # fmt: skip
"""For rounding activations and the cache, which the float model does not do."""
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Decoder(ABC):
    """It reads only schemes that it knows exactly. A misread source would pass every check, being its own baseline."""

    checkpoint: Checkpoint
    """As the files have it."""
    config: Mapping[str, Any]
    """The source's `quantization_config`, which may be empty."""

    scheme: ClassVar[str]
    """What a user would call it."""

    @abstractmethod
    def applies(self) -> bool:
        """From the headers and the config alone."""

    @abstractmethod
    def decoded(self) -> Checkpoint:
        """With tensors that are computed as they are read: see `derived.derive`."""

    @property
    def note(self) -> str:
        return (
            f"The source is already quantized ({self.scheme}). Its decoded weights are the float model in every "
            "comparison. Rounding twice costs accuracy, so start from the original checkpoint if you can."
        )

    @property
    def method(self) -> str:
        return str(self.config.get("quant_method", "")).lower()

    @cached_property
    def float_dtype(self) -> torch.dtype:
        """That of the tensors that were left float."""
        return main_dtype({name: spec for name, spec in self.checkpoint.specs.items() if name.endswith(".weight")})

    def layers_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.checkpoint.specs if name.endswith(f".{part}")]

    def spec(self, name: str) -> Spec:
        if name not in self.checkpoint.specs:
            raise self.refusal(f"{name} is missing")
        return self.checkpoint.specs[name]

    def weight(self, sources: Iterable[str], shape: Iterable[int], compute: Callable[[], Tensor]) -> Derivation:
        """Of `sources`, those that the checkpoint holds are used up."""
        held = tuple(name for name in sources if name in self.checkpoint.specs)
        return Derivation(
            held, Spec(self.float_dtype, tuple(shape)), lambda: compute().to(self.float_dtype).contiguous()
        )

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"qtool cannot decode this {self.scheme} source exactly: {cause}. Start from the float checkpoint."
        )


def fp4_values(packed: Tensor) -> Tensor:
    """Two E2M1 codes in each byte of the last dimension, the first in the low nibble."""
    table = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)])
    return table[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]


def scale_values(stored: Tensor) -> Tensor:
    """An unsigned byte is an exponent (E8M0), as in the MX formats. Anything else is the scale itself."""
    return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()
