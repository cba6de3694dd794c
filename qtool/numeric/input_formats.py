"""Activation formats: how a server quantizes a layer's inputs before it multiplies them by the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL, InputFormat
from qtool.numeric.kernels.fusing import peaks_of
from qtool.numeric.minifloat import FP4, FP8, Minifloat
from qtool.numeric.server_floats import mx_scales, nvfp4_global_scale, nvfp4_scales

_INT8_HALF_RANGE = 127.5


class DynamicInt8(InputFormat):
    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor:
        scales = peaks_of(groups).div_(_INT8_HALF_RANGE).clamp_(min=SMALLEST_NORMAL)[..., None]
        return (groups / scales).round_().clamp_(-128, 127).mul_(scales)


class DynamicFp8(InputFormat):
    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor:
        return FP8.rounded(groups, peaks_of(groups).div_(FP8.largest).clamp_(min=SMALLEST_NORMAL))


class StaticFp8(InputFormat):
    is_static = True

    def scale_for(self, peak: float, dtype: torch.dtype) -> float:
        return float(torch.tensor(max(peak / FP8.largest, torch.finfo(dtype).tiny)).to(dtype))

    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor:
        assert stored_scale is not None
        return FP8.rounded(groups, groups.new_full(groups.shape[:2], stored_scale))


class Nvfp4Inputs(InputFormat):
    """Quantizes activations to NVFP4, with dynamic group scales under one static global scale."""

    is_static = True

    def scale_for(self, peak: float, dtype: torch.dtype) -> float:
        return nvfp4_global_scale(peak)

    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor:
        assert stored_scale is not None
        return FP4.rounded(groups, nvfp4_scales(peaks_of(groups).div_(FP4.largest), stored_scale))


@dataclass(frozen=True)
class MicroscaledInputs(InputFormat):
    levels: Minifloat = FP4

    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor:
        return self.levels.rounded(groups, mx_scales(peaks_of(groups), self.levels.largest))


INT8_TOKEN = DynamicInt8("int8-token", "int8 inputs by token")
FP8_TOKEN = DynamicFp8("fp8-token", "fp8 inputs by token")
FP8_GROUP = DynamicFp8("fp8-group", "fp8 inputs in groups of 128", 128)
FP8_STATIC = StaticFp8("fp8-static", "fp8 inputs on a stored scale")
NVFP4_INPUTS = Nvfp4Inputs("nvfp4", "nvfp4 inputs", 16)
MXFP4_INPUTS = MicroscaledInputs("mxfp4", "mxfp4 inputs", 32, FP4)
MXFP8_INPUTS = MicroscaledInputs("mxfp8", "mxfp8 inputs", 32, FP8)
