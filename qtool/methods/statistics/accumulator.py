"""The sums over the calibration tokens that GPTQ works from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.cholesky import Factor
from qtool.methods.damping import ClippedHessianStats
from qtool.methods.statistics.hessians import check_finite
from qtool.numeric.products import Gram, add_cross, laid_out_for_sums

_HELD_OUT_SHARE = 1 / 32
_MOST_HELD_OUT = 1024
_LEAST_ROWS_TO_SPLIT = 32
_LEAST_ROWS_TO_SUM = 1024
"""Fewer, as a micro-batch has for one expert, wait for more. A product of few rows is mostly traffic in memory."""


class Tokens(NamedTuple):
    """A row for each token. The error in a layer's output is its `errors`, plus its weights times `input_error`."""

    inputs: Tensor
    input_error: Tensor | None = None
    """The float model's inputs less these."""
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
        return cls(
            torch.cat([part.inputs for part in parts]), torch.cat(input_errors) if input_errors else None, errors
        )


@dataclass(frozen=True)
class LayerStatistics:
    """What the calibration data shows of the layers that read one input X."""

    hessian: Tensor
    """XᵀX, up to a constant factor. A rounding that needs `QUANTIZED_INPUTS` may overwrite it."""
    tokens: float
    """How many it is the sum of."""
    clipped: ClippedHessianStats | None = None
    """For the damping. Always there with `QUANTIZED_INPUTS`."""
    input_error_product: Tensor | None = None
    """gapᵀ X, with the `input_error` of `Tokens`."""
    error_products: Mapping[str, Tensor] = field(default_factory=dict)
    """errorsᵀ X, by layer."""
    held_out: Tokens | None = None
    """A sample of the tokens by which to judge a fit. None where the errors of earlier layers are not known."""
    output_factors: Mapping[str, Factor] = field(default_factory=dict)
    """YAQA's Hessians over each layer's outputs, where the recipe asks for them."""


class HessianAccumulator:
    """Accumulates XᵀX, and the products of X with earlier layers' errors, for layers that share an input."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        batches: int = 0,
        rows: Mapping[str, int] | None = None,
        has_input_error: bool = False,
    ) -> None:
        """`batches` are those of all processes. Where there are errors, the last tokens of each are held out."""
        self._gram = Gram(width, device)
        self._process_group = process_group
        self._batches = batches
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self._clipped = ClippedHessianStats.of(zeros(0, width))
        self._input_error_product = zeros(width, width) if has_input_error else None
        self._error_products = {name: zeros(count, width) for name, count in (rows or {}).items()}
        self._to_split: list[Tokens] = []
        self._to_sum: list[Tokens] = []
        errors = {name: zeros(0, count) for name, count in (rows or {}).items()}
        self._held_out = (
            [Tokens(zeros(0, width), zeros(0, width) if has_input_error else None, errors)]
            if rows or has_input_error
            else []
        )

    def add(
        self, inputs: Tensor, input_error: Tensor | None = None, errors: Mapping[str, Tensor] | None = None
    ) -> None:
        """One micro-batch."""
        self._to_split.append(Tokens(inputs, input_error, errors or {}))
        if _count(self._to_split) >= _LEAST_ROWS_TO_SPLIT:
            self._split()
        if _count(self._to_sum) >= _LEAST_ROWS_TO_SUM:
            self._sum_up()

    def statistics(self, layer: str) -> LayerStatistics:
        """Over the whole team. `layer` is named if they are not finite."""
        self._split()
        self._sum_up()
        hessian = self._gram.total()
        process_group = self._process_group
        input_error_product = self._input_error_product
        process_group.all_reduce(
            [
                hessian,
                *self._clipped,
                *self._error_products.values(),
                *([] if input_error_product is None else [input_error_product]),
            ]
        )
        check_finite({layer: hessian})
        held_out = Tokens.joined(list(chain(*process_group.all_gather(self._held_out)))) if self._held_out else None
        tokens = process_group.total(self._gram.rows)
        return LayerStatistics(hessian, tokens, self._clipped, input_error_product, self._error_products, held_out)

    def _split(self) -> None:
        if not self._to_split:
            return
        tokens = Tokens.joined(self._to_split)
        self._to_split = []
        if self._held_out and (count := len(tokens.inputs)) > 1:
            held = math.ceil(min(count * _HELD_OUT_SHARE, _MOST_HELD_OUT / self._batches))
            # So few would miss the huge tokens, whose errors may outweigh all others. The largest stands for them.
            peak = tokens.inputs.norm(dim=1, dtype=torch.float32).argmax()[None]
            weight = (held / count) ** 0.5
            self._held_out.append(tokens.map(lambda rows: torch.cat([rows[-held:], rows[peak] * weight])))
            tokens = tokens.map(lambda rows: rows[:-held])
        self._clipped.add(ClippedHessianStats.of(tokens.inputs))
        self._to_sum.append(tokens)

    def _sum_up(self) -> None:
        if not self._to_sum:
            return
        (inputs, input_error, errors) = Tokens.joined(self._to_sum)
        self._to_sum = []
        inputs = laid_out_for_sums(inputs)
        self._gram.add(inputs)
        if self._input_error_product is not None and input_error is not None:
            add_cross(self._input_error_product, input_error, inputs)
        for name, total in self._error_products.items():
            add_cross(total, errors[name], inputs)


def _count(parts: Sequence[Tokens]) -> int:
    return sum(len(part.inputs) for part in parts)
