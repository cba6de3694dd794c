"""Small float formats such as FP8 and FP4, with a scale. They have subnormals and no infinities."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qtool.numeric.format import Format, Grid, ungrouped
from qtool.numeric.kernels import fusing

_FP32_BIAS = 127
_FP32_MANTISSA = 23


@dataclass(frozen=True, kw_only=True)
class Minifloat(Format):
    mantissa_bits: int
    largest: float
    """The greatest finite magnitude. Codes above it are NaN, as in e4m3fn."""

    @property
    def least_exponent(self) -> int:
        exponent_bits = self.bits - 1 - self.mantissa_bits
        return 2 - 2 ** (exponent_bits - 1)

    @property
    def sorted_levels(self) -> Tensor:
        values = _values(self.bits, self.mantissa_bits, self.least_exponent, self.largest)
        return values[values.isfinite()].unique()

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        peaks = fusing.peaks_of(self.grouped(weight))
        if self.group_rows > 1:
            padded = torch.nn.functional.pad(peaks, (0, 0, 0, -len(peaks) % self.group_rows))
            peaks = padded.unflatten(0, (-1, self.group_rows)).amax(1)
        # CUDA turns division by a Python number into a product, which rounds differently.
        return {"scales": self.stored_scales(peaks / peaks.new_full((), self.largest))}

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        groups = self.grouped(weight)
        scales, _ = self.scales_and_offsets(grid, len(weight))
        if fusing.is_fused(groups):
            shape = float(self.largest), self.least_exponent, self.mantissa_bits, self.bits
            blank = groups.new_empty(groups.shape, dtype=self.code_dtype)
            return ungrouped(fusing.fused("encode_minifloats", blank, groups, scales, *shape), weight.shape[1])
        scaled = groups / scales[..., None]
        size = scaled.abs().clamp_(max=self.largest)
        exponent = ((size.view(torch.int32) >> _FP32_MANTISSA) - _FP32_BIAS).clamp_(min=self.least_exponent)
        per_unit = ((self.mantissa_bits + _FP32_BIAS - exponent) << _FP32_MANTISSA).view(torch.float32)
        # A mantissa that rounds up to the next power of two carries into the exponent by plain addition.
        codes = ((exponent - self.least_exponent) << self.mantissa_bits) + size.mul_(per_unit).round_().int()
        codes |= scaled.signbit().int() << (self.bits - 1)
        return ungrouped(codes.to(self.code_dtype), weight.shape[1])

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        table = _values(self.bits, self.mantissa_bits, self.least_exponent, self.largest).to(codes.device)
        values = table[self.grouped(codes).int()]
        return ungrouped(values.mul_(self.scales_and_offsets(grid, len(codes))[0][..., None]), codes.shape[1])

    def rounded(self, groups: Tensor, scales: Tensor) -> Tensor:
        """Quantizes and dequantizes values of [rows, groups, width], given a scale for each group."""
        if fusing.is_fused(groups):
            shape = float(self.largest), self.least_exponent, self.mantissa_bits
            return fusing.fused("round_to_minifloats", groups.new_empty(groups.shape), groups, scales, *shape)
        return self.nearest(groups / scales[..., None]).mul_(scales[..., None])

    def nearest(self, values: Tensor) -> Tensor:
        """Rounds unscaled fp32 values to the nearest value of this float format. Ties go to even codes."""
        size = values.abs().clamp_(max=self.largest)
        exponent = (size.view(torch.int32) >> _FP32_MANTISSA).clamp_(min=self.least_exponent + _FP32_BIAS)
        # Added to this, a value keeps only the bits that the format has.
        large = (exponent.add_(_FP32_MANTISSA - self.mantissa_bits) << _FP32_MANTISSA).view(torch.float32)
        return size.add_(large).sub_(large).copysign_(values)


@cache
def _values(bits: int, mantissa_bits: int, least_exponent: int, largest: float) -> Tensor:
    sizes = []
    for code in range(2 ** (bits - 1)):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        fraction = mantissa / 2**mantissa_bits + (exponent > 0)
        size = fraction * 2.0 ** (max(exponent - 1, 0) + least_exponent)
        sizes.append(size if size <= largest else float("nan"))
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float32, device="cpu")


FP8 = Minifloat(name="fp8", bits=8, mantissa_bits=3, largest=448)
FP8_480 = Minifloat(name="fp8-480", bits=8, mantissa_bits=3, largest=480)
FP6 = Minifloat(name="fp6", bits=6, mantissa_bits=2, largest=28)
FP4 = Minifloat(name="fp4", bits=4, mantissa_bits=1, largest=6)
FP12 = Minifloat(name="fp12", bits=12, mantissa_bits=7, largest=510)
