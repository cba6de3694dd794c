"""The sums over the calibration tokens that GPTQ works from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.common.team import ALONE, Team
from qtool.methods.cholesky import Factor
from qtool.methods.damping import Ordinary
from qtool.methods.statistics.hessians import check_finite
from qtool.numeric.products import Gram, add_cross, laid_out_for_sums

_HELD_OUT_SHARE = 1 / 32
_MOST_HELD_OUT = 1024
_LEAST_ROWS_TO_SPLIT = 32
_LEAST_ROWS_TO_SUM = 1024
"""Fewer, as a micro-batch has for one expert, wait for more. A product of few rows is mostly traffic in memory."""


class Tokens(NamedTuple):
    """A row for each token. The error in a layer's output is its `errors`, plus its weights times `gap`."""

    inputs: Tensor
    gap: Tensor | None = None
    """The float model's inputs less these."""
    errors: Mapping[str, Tensor] = {}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        errors = {name: change(error) for name, error in self.errors.items()}
        return Tokens(change(self.inputs), None if self.gap is None else change(self.gap), errors)

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) == 1:
            return parts[0]
        gaps = [part.gap for part in parts if part.gap is not None]
        errors = {name: torch.cat([part.errors[name] for part in parts]) for name in parts[0].errors}
        return cls(torch.cat([part.inputs for part in parts]), torch.cat(gaps) if gaps else None, errors)


@dataclass(frozen=True)
class LayerStatistics:
    """What the calibration data shows of the layers that read one input X."""

    hessian: Tensor
    """XᵀX, up to a constant factor. A rounding that needs `QUANTIZED_INPUTS` may overwrite it."""
    tokens: float
    """How many it is the sum of."""
    ordinary: Ordinary | None = None
    """For the damping. Always there with `QUANTIZED_INPUTS`."""
    gap_product: Tensor | None = None
    """gapᵀ X, with the `gap` of `Tokens`."""
    error_products: Mapping[str, Tensor] = field(default_factory=dict)
    """errorsᵀ X, by layer."""
    held_out: Tokens | None = None
    """A sample of the tokens by which to judge a fit. None where the errors of earlier layers are not known."""
    output_factors: Mapping[str, Factor] = field(default_factory=dict)
    """YAQA's Hessians over each layer's outputs, where the recipe asks for them."""


class Sums:
    """For layers with one input. The errors of earlier layers are summed for those that `rows` names, or by `gap`."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        team: Team = ALONE,
        batches: int = 0,
        rows: Mapping[str, int] | None = None,
        has_gap: bool = False,
    ) -> None:
        """`batches` are those of all processes. Where there are errors, the last tokens of each are held out."""
        self._gram = Gram(width, device)
        self._team = team
        self._batches = batches
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self._ordinary = Ordinary.of(zeros(0, width))
        self._gap_product = zeros(width, width) if has_gap else None
        self._error_products = {name: zeros(count, width) for name, count in (rows or {}).items()}
        self._to_split: list[Tokens] = []
        self._to_sum: list[Tokens] = []
        errors = {name: zeros(0, count) for name, count in (rows or {}).items()}
        self._held_out = (
            [Tokens(zeros(0, width), zeros(0, width) if has_gap else None, errors)] if rows or has_gap else []
        )

    def add(self, inputs: Tensor, gap: Tensor | None = None, errors: Mapping[str, Tensor] | None = None) -> None:
        """One micro-batch."""
        self._to_split.append(Tokens(inputs, gap, errors or {}))
        if _count(self._to_split) >= _LEAST_ROWS_TO_SPLIT:
            self._split()
        if _count(self._to_sum) >= _LEAST_ROWS_TO_SUM:
            self._sum_up()

    def statistics(self, layer: str) -> LayerStatistics:
        """Over the whole team. `layer` is named if they are not finite."""
        self._split()
        self._sum_up()
        hessian = self._gram.total()
        team = self._team
        gap_product = self._gap_product
        team.add_up(
            [hessian, *self._ordinary, *self._error_products.values(), *([] if gap_product is None else [gap_product])]
        )
        check_finite({layer: hessian})
        held_out = Tokens.joined(list(chain(*team.from_all(self._held_out)))) if self._held_out else None
        tokens = team.total(self._gram.rows)
        return LayerStatistics(hessian, tokens, self._ordinary, gap_product, self._error_products, held_out)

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
        self._ordinary.add(Ordinary.of(tokens.inputs))
        self._to_sum.append(tokens)

    def _sum_up(self) -> None:
        if not self._to_sum:
            return
        (inputs, gap, errors) = Tokens.joined(self._to_sum)
        self._to_sum = []
        inputs = laid_out_for_sums(inputs)
        self._gram.add(inputs)
        if self._gap_product is not None and gap is not None:
            add_cross(self._gap_product, gap, inputs)
        for name, total in self._error_products.items():
            add_cross(total, errors[name], inputs)


def _count(parts: Sequence[Tokens]) -> int:
    return sum(len(part.inputs) for part in parts)
