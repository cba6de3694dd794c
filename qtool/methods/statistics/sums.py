"""The sums that GPTQ works from, kept apart for the tokens to fit on and for those held out to judge the fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from qtool.common.team import ALONE, Team
from qtool.methods.cholesky import Factor
from qtool.methods.statistics.hessians import check_finite
from qtool.numeric.products import Gram, cross, laid_out_for_sums, linear

_ONE_BATCH_IN = 8


@dataclass(frozen=True)
class Sums:
    """Over some tokens, for layers with one input X."""

    hessian: Tensor
    """XᵀX, up to a constant factor."""
    error_products: dict[str, Tensor]
    """EᵀX for each layer, where E is the error that earlier rounding puts in its output. Empty where E is unknown."""


@dataclass(frozen=True)
class LayerStatistics:
    """What the calibration data shows of the layers that read one input."""

    fitted: Sums
    held_out: Sums | None = None
    """Of other tokens, by which a choice made on `fitted` can be judged. Always there with `QUANTIZED_INPUTS`."""
    output_factors: Mapping[str, Factor] = field(default_factory=dict)
    """YAQA's Hessians over each layer's outputs, where the recipe asks for them."""

    @cached_property
    def total(self) -> Sums:
        """Over all tokens. It uses up the two parts, since a wide Hessian is among the largest things in memory."""
        fitted, held_out = self.fitted, self.held_out
        if held_out is None:
            return fitted
        fitted.hessian.add_(held_out.hessian)
        held_out.hessian.set_()  # type: ignore[call-overload]
        products = {name: own + held_out.error_products[name] for name, own in fitted.error_products.items()}
        return Sums(fitted.hessian, products)


def _first_held_out_row(batch: int, batches: int, rows: int) -> int:
    """One micro-batch in eight is held out. Where there are fewer than four, the last quarter of each is."""
    if batches < _ONE_BATCH_IN // 2:
        return rows - rows // 4
    return 0 if batch % _ONE_BATCH_IN == _ONE_BATCH_IN // 2 - 1 else rows


class SplitSums:
    """For layers with one input. Only those whose `weights` are given get an error product."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        batches: int,
        weights: Mapping[str, Tensor] | None = None,
        team: Team = ALONE,
    ) -> None:
        self._all_batches, self._team = sum(team.from_all(batches)), team
        self._fitted = _Accumulator(weights or {}, width, device)
        self._held_out = _Accumulator(weights or {}, width, device)

    def count_tokens(self) -> int:
        """Over the whole team."""
        return sum(self._team.from_all(self._fitted.gram.rows + self._held_out.gram.rows))

    def add(
        self, batch: int, inputs: Tensor, gap: Tensor | None = None, residuals: Mapping[str, Tensor] | None = None
    ) -> None:
        """`gap` is the float model's inputs less these, and `residuals` the error where a layer adds to the stream."""
        among_all = self._team.rank + batch * self._team.size  # so that any number of processes hold out the same
        split = _first_held_out_row(among_all, self._all_batches, len(inputs))
        for sums, rows in ((self._fitted, slice(None, split)), (self._held_out, slice(split, None))):
            if len(inputs[rows]):
                own_inputs = laid_out_for_sums(inputs[rows])
                sums.gram.add(own_inputs)
                if gap is not None:
                    sums.add_gap(own_inputs, gap[rows])
                for name, error in (residuals or {}).items():
                    sums.error_products[name] += cross(error[rows], own_inputs)

    def totals(self, layer: str) -> tuple[Sums, Sums]:
        """To fit on, and held out, over the whole team. `layer` is named if they are not finite."""
        fitted, held_out = self._fitted.totals(), self._held_out.totals()
        for part in (fitted, held_out):
            self._team.add_up([part.hessian, *part.error_products.values()])
            check_finite(part.hessian, layer)
        return fitted, held_out


class _Accumulator:
    """EᵀX of a layer is (W gapᵀ + residualᵀ) X, and the cheaper way to bracket that depends on its shape."""

    def __init__(self, weights: Mapping[str, Tensor], width: int, device: torch.device) -> None:
        self.gram, self._weights = Gram(width, device), weights
        self._narrows = sum(map(len, weights.values())) <= width
        self._gaps: Tensor | None = None
        self.error_products = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def add_gap(self, inputs: Tensor, gap: Tensor) -> None:
        if self._narrows:
            for name, weight in self._weights.items():
                self.error_products[name] += cross(linear(gap, weight.to(gap.dtype)), inputs)
        else:
            self._gaps = cross(inputs, gap) if self._gaps is None else self._gaps.add_(cross(inputs, gap))

    def totals(self) -> Sums:
        products = self.error_products
        if self._gaps is not None:
            products = {name: linear(weight, self._gaps) + products[name] for name, weight in self._weights.items()}
        return Sums(self.gram.total(), products)
