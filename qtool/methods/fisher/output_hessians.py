"""YAQA's Hessian over each layer's outputs: the covariance of the guide's gradients there."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.methods.cholesky import Factor, attempt_factors, factorize
from qtool.methods.fisher.guide import Guide, tempered
from qtool.model.block import Block
from qtool.model.trace import Wiring
from qtool.numeric.format import Format
from qtool.numeric.products import Gram, cross

_DAMPINGS = (0.25, 1.0, 5.0)
_WORTHWHILE = 0.97


def output_factors(
    guide: Guide, block: Block, wiring: Wiring, formats: Mapping[str, Format], divisors: Mapping[str, Tensor]
) -> dict[str, Factor]:
    """For the layers that gain by one. `divisors` are what the transforms have divided a layer's outputs by."""
    factors = {}
    for layer in (layer for readers in wiring.readers for layer in readers):
        if layer.name not in formats or formats[layer.name].group_rows > 1:
            continue
        gradients = guide.gradients(layer.name, block.tensors[layer.weight_key].device)
        if gradients is not None and (
            factor := _best_factor(tempered(gradients.float() * divisors.get(layer.name, 1)))
        ):
            factors[layer.name] = factor
    return factors


def _best_factor(gradients: Tensor) -> Factor | None:
    """With the damping that does best on the last quarter of the tokens. None if no damping gains there."""
    fitted, held_out = gradients.tensor_split([len(gradients) - len(gradients) // 4])
    gram = Gram(gradients.shape[1], gradients.device)
    gram.add(fitted)
    hessian = gram.total()
    losses = [
        factor.left_after_feedback(held_out).where(is_sound, torch.inf)
        for factor, is_sound in attempt_factors(hessian, _DAMPINGS)
    ]
    without = _WORTHWHILE * held_out.square().sum()
    best = (None, *_DAMPINGS)[int(torch.stack([without, *losses]).nan_to_num(torch.inf).argmin())]
    return factorize(hessian.add_(cross(held_out, held_out)), best) if best else None
