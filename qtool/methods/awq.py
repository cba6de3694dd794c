"""AWQ's scaling (Lin et al.): widen the input channels that carry large activations, so they round more finely.

A candidate s loses D = W - Q(W s) / s, and its output error is tr(D H Dᵀ). The search thus runs no forward pass,
and its cost does not depend on the number of tokens.
"""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from qtool.model.block import Block
from qtool.model.folds import Fold
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.products import linear

_STEPS = 20
_COARSE_STRIDE = 3
_SAMPLED_ROWS = 512
"""One exponent is at stake, and this many rows of a layer settle it."""


def best_scales(block: Block, fold: Fold, hessian: Tensor, formats: Mapping[str, Format]) -> tuple[Tensor, float]:
    """The scales for a fold's inputs, and the exponent behind them: 0 where no scaling beats none."""
    energy = fold.shared(hessian.diagonal())
    # The floor keeps a dead channel from stretching the range of the scales.
    sizes = energy.clamp(min=max(float(energy.median()) * 1e-2, float(energy.max()) * 1e-8, SMALLEST_NORMAL)).sqrt()
    sizes /= sizes.log().mean().exp()
    samples = []
    for layer in fold.consumers:
        if layer.name in formats:
            stride = -(-layer.rows // _SAMPLED_ROWS)
            rows = layer.oriented(block.tensors[layer.weight_key])[::stride].float().contiguous()
            samples.append((rows, stride, formats[layer.name]))

    @cache
    def output_error(step: int) -> float:
        scales = sizes ** (step / _STEPS)
        importance = hessian.diagonal() / scales.square()
        total = torch.zeros((), device=hessian.device)
        for rows, stride, number in samples:
            scaled = rows * scales
            lost = number.residual(scaled, number.fit(scaled, importance)).div_(scales)
            total += stride * linear(lost, hessian).mul_(lost).sum()
        return float(total)

    coarse = min(range(0, _STEPS, _COARSE_STRIDE), key=output_error)
    step = min(range(max(coarse - _COARSE_STRIDE + 1, 0), coarse + _COARSE_STRIDE), key=output_error)
    return fold.storable(block, sizes ** (step / _STEPS)), step / _STEPS
