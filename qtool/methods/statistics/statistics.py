"""Calibration statistics of a layer's inputs X. They depend on no number format and no size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.methods.cholesky import DenseFactor
from qtool.methods.damping import ClippedHessianStats


class Level(IntEnum):
    """The part of the Hessian XᵀX that is collected."""

    BLOCK_DIAGONAL = auto()
    LOW_RANK = auto()
    """The diagonal, and a low-rank approximation of the whole."""
    FULL = auto()


class Tokens(NamedTuple):
    """A layer's inputs, a row for each token. Its output error is `errors` plus its weights times `input_error`."""

    inputs: Tensor
    input_error: Tensor | None = None
    """X_float - X_quantized."""
    errors: Mapping[str, Tensor] = {}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        errors = {name: change(error) for name, error in self.errors.items()}
        return Tokens(change(self.inputs), None if self.input_error is None else change(self.input_error), errors)

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) == 1:
            return parts[0]
        input_errors = [part.input_error for part in parts if part.input_error is not None]
        errors = {name: torch.cat([part.errors[name] for part in parts]) for name in parts[0].errors}
        inputs = torch.cat([part.inputs for part in parts])
        return cls(inputs, torch.cat(input_errors) if input_errors else None, errors)


class EarlierErrors(NamedTuple):
    """The correlation between a layer's inputs X and the error of the layers that are already rounded."""

    input_error_product: Tensor | None
    """(X_float - X)ᵀ X."""
    error_products: Mapping[str, Tensor]
    """For each layer, its output error transposed, times X."""
    held_out: Tokens
    """Tokens that were left out of the Hessian, to validate a correction on."""


@dataclass(frozen=True)
class Statistics:
    """The calibration statistics of the layers that share an input X. The Hessian is XᵀX, up to a constant factor."""

    tokens: float
    diagonal: Tensor
    low_rank: Tensor | None = None
    """U of shape [columns, rank]. The Hessian is about U Uᵀ off its diagonal."""
    sinks: Tensor | None = None
    """S of shape [columns, a few]. Attention sinks add S Sᵀ to the Hessian, and are left out of its damping."""
    imatrix: Tensor | None = None
    """Each column's plain sum of squares, as llama.cpp collects it. In `diagonal`, massive activations are clipped."""
    matrix: Tensor | None = None
    """The full Hessian, or the stack of its diagonal blocks. GPTQ overwrites it with its Cholesky factor."""
    least_damping: float = 0
    clipped: ClippedHessianStats | None = None
    earlier_errors: EarlierErrors | None = None
    output_factors: Mapping[str, DenseFactor] = field(default_factory=dict)
    """YAQA's factorized Hessian over each layer's outputs, if the recipe uses YAQA."""

    @property
    def hessian(self) -> Tensor:
        assert self.matrix is not None, "these statistics were collected without the full Hessian"
        return self.matrix


def check_finite(layer: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise InputError(
            f"The model feeds NaN or infinity to {layer} on the calibration data. "
            "Check the model and the data, or use a data-free method."
        )
