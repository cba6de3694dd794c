"""How a server rounds a layer's inputs before it multiplies them by the quantized weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL
from qtool.numeric.fusing import peaks_of
from qtool.numeric.minifloat import FP4, FP8, Minifloat
from qtool.numeric.server_floats import mx_scales, nvfp4_global_scale, nvfp4_scales

_INT8_HALF_RANGE = 127.5


@dataclass(frozen=True)
class InputFormat(ABC):
    name: str
    description: str
    group_size: int | None = None
    """Inputs that share a scale; None is all of a token's."""

    is_static: ClassVar[bool] = False
    """Whether it has a scale that is measured on calibration data, and stored."""

    def round(self, inputs: Tensor, stored_scale: float | None = None) -> Tensor:
        groups = (
            inputs.detach()
            .float()
            .reshape(-1, inputs.shape[-1])
            .unflatten(-1, (-1, self.group_size or inputs.shape[-1]))
        )
        rounded = self._round_groups(groups, stored_scale).reshape(inputs.shape).to(inputs.dtype)
        return inputs + (rounded - inputs).detach() if inputs.requires_grad else rounded

    def scale_for(self, peak: float, dtype: torch.dtype) -> float:
        """The scale to store for inputs up to `peak`, in a model of this dtype. A dynamic format ignores it."""
        return 1.0

    @abstractmethod
    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor: ...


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
    """Each group's scale is found as the model runs, under a global one that is stored."""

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
