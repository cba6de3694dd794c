"""FP8 and FP4 formats for inference servers: per-tensor scales, NVFP4, and MX's power-of-two scales.

Whatever the checkpoint stores, the scales here are the plain fp32 factor of each group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from qtool.numeric.constants import constants
from qtool.numeric.format import SMALLEST_NORMAL, Grid, ungrouped
from qtool.numeric.kernels import fusing
from qtool.numeric.level_rounding import least_error
from qtool.numeric.minifloat import FP4, FP8, Minifloat

_EXPONENT_MASK = 0x7F800000
_QUARTER_OF_A_MANTISSA = 1 << 21
_LEAST_PEAK = 1e-20
_LEAST_FP8 = 2.0**-9
_MANTISSA = (1 << 23) - 1


@dataclass(frozen=True, kw_only=True)
class TensorFloat(Minifloat):
    """A float format with one scale for the whole matrix, shared with the matrices that a server fuses with it."""

    scale: float | None = field(default=None, compare=False)

    shares_a_scale = True
    is_for_servers = True
    tuned_parts = ()
    grouping = "one scale"

    @property
    def awaits_a_peak(self) -> bool:
        return self.scale is None

    def for_peak(self, peak: float) -> Self:
        """Fixes the per-tensor scale, with headroom above the largest weight since GPTQ moves weights."""
        return replace(self, scale=float(super().stored_scales(torch.tensor(1.25 * peak / self.largest))))

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        scale = self.scale or self.for_peak(float(weight.abs().max())).scale
        return {"scales": weight.new_full((len(weight), 1), scale or 0, dtype=self.scale_dtype)}


@dataclass(frozen=True, kw_only=True)
class PowerOfTwoBlocks(Minifloat):
    """Block FP8 with power-of-two scales. With any others, vLLM's DeepGEMM would requantize the weights."""

    tuned_parts = ()

    def stored_scales(self, scales: Tensor) -> Tensor:
        # Rounds up through the bits, since MPS has no frexp.
        bits = scales.float().clamp(*self.scale_limits).view(torch.int32)
        return super().stored_scales(((bits + _MANTISSA) & ~_MANTISSA).view(torch.float32))


@dataclass(frozen=True, kw_only=True)
class _Searched(Minifloat):
    """A float format in which each group takes the storable scale with the least error."""

    is_for_servers = True

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        groups = self.grouped(weight)
        costs: Tensor | int = 1
        if importance is not None:
            costs = self.grouped(importance[None] / importance.max().clamp(min=SMALLEST_NORMAL))
        candidates = self.candidates(fusing.peaks_of(groups))

        def errors(picked: slice) -> Tensor:
            scales = candidates[picked]
            repeated = groups.expand(len(scales), -1, -1, -1).flatten(0, 1)
            return self._rounding_error(repeated, scales.flatten(0, 1)).square_().mul_(costs).sum(-1).view_as(scales)

        return {"scales": least_error(candidates, errors, groups)}

    def candidates(self, peaks: Tensor) -> Tensor:
        """Returns the scales to try, as [candidates, rows, groups]."""
        raise NotImplementedError

    def clipped_grids(self, weight: Tensor) -> Iterator[Grid]:
        return ({"scales": scales} for scales in self.candidates(fusing.peaks_of(self.grouped(weight))))

    def residual(self, weight: Tensor, grid: Grid) -> Tensor:
        return ungrouped(self._rounding_error(self.grouped(weight), grid["scales"]), weight.shape[1])

    def _rounding_error(self, groups: Tensor, scales: Tensor) -> Tensor:
        return self.rounded(groups, scales).neg_().add_(groups)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(_Searched):
    """NVFP4: each group's scale is an FP8 number, divided by a global scale that fused matrices share."""

    global_scale: float | None = field(default=None, compare=False)

    shares_a_scale = True

    @property
    def awaits_a_peak(self) -> bool:
        return self.global_scale is None

    def for_peak(self, peak: float) -> Self:
        """Fixes NVFP4's global scale, with headroom for the largest candidate scale of the largest group."""
        return replace(self, global_scale=nvfp4_global_scale(1.75 * peak))

    def candidates(self, peaks: Tensor) -> Tensor:
        """Returns scales about an FP8 step apart, from clipping the absmax by a sixth to mapping it to level 4."""
        overall = self.global_scale or self.for_peak(float(peaks.max())).global_scale
        assert overall
        factors = constants(tuple(1.09**step / self.largest for step in range(-2, 7)), peaks.device)
        return nvfp4_scales(peaks * factors[:, None, None], overall)

    def stored_scales(self, scales: Tensor) -> Tensor:
        assert self.global_scale
        return nvfp4_scales(scales, self.global_scale)


@dataclass(frozen=True, kw_only=True)
class Microscaled(_Searched):
    """The OCP's microscaling (MX) formats, in which a group's scale is a power of two."""

    shifts: tuple[int, ...]
    """The offsets to try on a group's exponent, relative to the one that servers use for activations."""

    tuned_parts = ()  # no small change of a power of two can be stored

    def candidates(self, peaks: Tensor) -> Tensor:
        factors = constants(tuple(2.0**shift for shift in self.shifts), peaks.device)
        return mx_scales(peaks, self.largest) * factors[:, None, None]


def nvfp4_global_scale(peak: float) -> float:
    return float(torch.tensor(FP8.largest * FP4.largest / max(peak, _LEAST_PEAK), dtype=torch.float32))


def nvfp4_scales(wanted: Tensor, global_scale: float) -> Tensor:
    return FP8.nearest(wanted * global_scale).clamp_(min=_LEAST_FP8).div_(wanted.new_full((), global_scale))


def mx_scales(peaks: Tensor, largest: float) -> Tensor:
    """Returns MX scales: the absmax's power of two (the next one from 1.75 up), over that of the largest level."""
    pattern = peaks.clamp(min=_LEAST_PEAK).view(torch.int32).add_(_QUARTER_OF_A_MANTISSA)
    return (pattern & _EXPONENT_MASK).view(torch.float32) / 2 ** (int(largest).bit_length() - 1)


FP8_TENSOR = TensorFloat(name="fp8", bits=8, mantissa_bits=3, largest=448)
NVFP4 = Nvfp4(name="nvfp4", bits=4, mantissa_bits=1, largest=6, group_size=16)
MXFP4 = Microscaled(name="mxfp4", bits=4, mantissa_bits=1, largest=6, group_size=32, shifts=(0, -1, 1))
MXFP8 = Microscaled(name="mxfp8", bits=8, mantissa_bits=3, largest=448, group_size=32, shifts=(0,))
FP8_BLOCKS = PowerOfTwoBlocks(name="fp8", bits=8, mantissa_bits=3, largest=448, group_size=128, group_rows=128)
