"""The sums that GPTQ works from, kept apart for the tokens to fit on and for those held out to judge the fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.common.team import ALONE, Team
from qtool.methods.hessians import check_finite
from qtool.methods.holdout import first_held_out_row
from qtool.numeric.products import Gram, cross, laid_out_for_sums, linear


@dataclass(frozen=True)
class Moments:
    """Sums over some tokens, for layers with one input X."""

    hessian: Tensor
    """XᵀX"""
    drifts: dict[str, Tensor]
    """EᵀX for each layer, where E is the error that earlier rounding puts in its output. Empty where E is unknown."""

    def absorb(self, other: "Moments") -> "Moments":
        """Adds `other`, and frees it: a wide layer's Hessian is among the largest things in memory."""
        self.hessian.add_(other.hessian)
        other.hessian.set_()  # type: ignore[call-overload]
        return Moments(self.hessian, {name: drift + other.drifts[name] for name, drift in self.drifts.items()})


class SplitSums:
    """For layers with one input. Only those whose `weights` are given get a drift."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        batches: int,
        weights: Mapping[str, Tensor] | None = None,
        team: Team = ALONE,
    ) -> None:
        self._batches, self._team = batches, team
        self._fitted = _Sums(weights or {}, width, device)
        self._held_out = _Sums(weights or {}, width, device)

    def count_tokens(self) -> int:
        """Over the whole team."""
        return sum(self._team.from_all(self._fitted.gram.rows + self._held_out.gram.rows))

    def add(
        self, batch: int, inputs: Tensor, gap: Tensor | None = None, residuals: Mapping[str, Tensor] | None = None
    ) -> None:
        """`gap` is the float model's inputs less these, and `residuals` the error where a layer adds to the stream."""
        split = first_held_out_row(batch, self._batches, len(inputs))
        for sums, rows in ((self._fitted, slice(None, split)), (self._held_out, slice(split, None))):
            if len(inputs[rows]):
                own_inputs = laid_out_for_sums(inputs[rows])
                sums.gram.add(own_inputs)
                if gap is not None:
                    sums.add_gap(own_inputs, gap[rows])
                for name, error in (residuals or {}).items():
                    sums.drifts[name] += cross(error[rows], own_inputs)

    def moments(self, layer: str) -> tuple[Moments, Moments]:
        """To fit on, and held out, over the whole team. `layer` is named if they are not finite."""
        fitted, held_out = self._fitted.moments(), self._held_out.moments()
        for moments in (fitted, held_out):
            self._team.add_up([moments.hessian, *moments.drifts.values()])
            check_finite(moments.hessian, layer)
        return fitted, held_out


class _Sums:
    """The drift of a layer is (W gapᵀ + residualᵀ) X, and the cheaper way to bracket that depends on its shape."""

    def __init__(self, weights: Mapping[str, Tensor], width: int, device: torch.device) -> None:
        self.gram, self._weights = Gram(width, device), weights
        self._narrows = sum(map(len, weights.values())) <= width
        self._gaps: Tensor | None = None
        self.drifts = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def add_gap(self, inputs: Tensor, gap: Tensor) -> None:
        if self._narrows:
            for name, weight in self._weights.items():
                self.drifts[name] += cross(linear(gap, weight.to(gap.dtype)), inputs)
        else:
            self._gaps = cross(inputs, gap) if self._gaps is None else self._gaps.add_(cross(inputs, gap))

    def moments(self) -> Moments:
        drifts = self.drifts
        if self._gaps is not None:
            drifts = {name: linear(weight, self._gaps) + drifts[name] for name, weight in self._weights.items()}
        return Moments(self.gram.total(), drifts)
