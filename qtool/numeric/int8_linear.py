"""Approximates a linear layer with int8 products (W8A8), which a CPU with VNNI runs about twice as fast as bf16."""

import torch
from torch import Tensor

from qtool.numeric.products import linear, uses_onednn

MIN_WIDTH = 1024  # in a smaller layer, quantizing the inputs costs more than it saves
_MIN_TOKENS = 512
_CHECKED_TOKENS = 64
_TOLERANCE = 0.08
"""The mean relative error of a token's output beyond which the layer stays in floats. 4-bit weights cause more."""
_ROWS_AT_ONCE = 512
_LEAST_PEAK = 1e-20


def has_int8_products(device: torch.device) -> bool:
    """True if torch multiplies int8 through oneDNN, which it does only with AVX-512 VNNI."""
    return uses_onednn(device) and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class Int8Linear:
    """Computes a layer in int8 if that is accurate on its first inputs. Those also set SmoothQuant's channel scales."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._is_accurate: bool | None = None

    def __call__(self, input: Tensor) -> Tensor:
        is_worth_it = input.dim() == 3 and input.shape[:2].numel() >= _MIN_TOKENS
        if is_worth_it and self._is_accurate is None:
            self._is_accurate = self._prepare(input.flatten(0, 1))
        if not (is_worth_it and self._is_accurate):
            return linear(input, self._weight, self._bias)
        output = self._product(input.flatten(0, 1)).unflatten(0, input.shape[:2])
        # The massive activations of an attention sink must cancel exactly in the last blocks.
        output[:, 0] = linear(input[:, 0], self._weight)
        return output if self._bias is None else output.add_(self._bias)

    def _prepare(self, rows: Tensor) -> bool:
        sizes = rows.abs()
        input_peaks = sizes.div_(_peaks(sizes)).amax(0).float().clamp(min=1e-3)
        weight_peaks = torch.stack([part.abs().amax(0) for part in self._weight.split(_ROWS_AT_ONCE)]).amax(0).float()
        # Powers of two, so that the scaling itself is exact.
        exponents = (input_peaks / weight_peaks.clamp(min=_LEAST_PEAK)).log2().mul_(0.5)
        smoothing = (exponents - exponents.median()).round_().clamp_(-8, 8).exp2_().to(rows.dtype)
        self._inverse_smoothing = smoothing.reciprocal()
        codes, scales = zip(*(_quantized(part * smoothing) for part in self._weight.split(_ROWS_AT_ONCE)), strict=True)
        self._codes = torch.cat(codes)
        self._scales = torch.cat(scales)[:, 0]
        sample = rows[1 :: len(rows) // _CHECKED_TOKENS - 1]
        expected = linear(sample, self._weight).float()
        errors = (self._product(sample) - expected).norm(dim=1) / expected.norm(dim=1)
        return bool(errors.mean() < _TOLERANCE)

    def _product(self, rows: Tensor) -> Tensor:
        codes, scales = _quantized(rows * self._inverse_smoothing)
        return torch._int_mm(codes, self._codes.T).to(rows.dtype).mul_(scales).mul_(self._scales)


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 codes and a scale for each row. It overwrites `rows`."""
    scales = _peaks(rows.abs()) / 126  # the quotient is rounded, and must not reach 128
    return rows.div_(scales).round_().to(torch.int8), scales


def _peaks(sizes: Tensor) -> Tensor:
    return sizes.amax(1, keepdim=True).clamp_(min=_LEAST_PEAK)
