"""YAQA's Hessian over each layer's outputs: the covariance of the guide's gradients there."""

from collections.abc import Mapping

from torch import Tensor

from qtool.methods.cholesky import Factor
from qtool.methods.damping import damped_factor
from qtool.methods.fisher.guide import Guide, tempered
from qtool.model.block import Block
from qtool.model.trace import Wiring
from qtool.numeric.format import Format
from qtool.numeric.products import Gram


def output_factors(
    guide: Guide, block: Block, wiring: Wiring, formats: Mapping[str, Format], divisors: Mapping[str, Tensor]
) -> dict[str, Factor]:
    """By layer. `divisors` are what the transforms have divided a layer's outputs by."""
    sharing = {layer.name: [layer] for readers in wiring.readers for layer in readers}
    for module, sets in wiring.experts.items():  # its experts' last layers all add to its output
        sharing[module] = [readers[0] for readers in sets if readers[0].ends_an_expert]
    factors: dict[str, Factor] = {}
    for module, layers in sharing.items():
        names = [layer.name for layer in layers if layer.name in formats and formats[layer.name].group_rows == 1]
        gradients = guide.gradients(module, block.tensors[layers[0].weight_key].device) if names else None
        if gradients is not None and (factor := _factor(tempered(gradients.float() * divisors.get(module, 1)))):
            factors |= dict.fromkeys(names, factor)
    return factors


def _factor(gradients: Tensor) -> Factor | None:
    gram = Gram(gradients.shape[1], gradients.device)
    gram.add(gradients)
    factor = damped_factor(gram.total()[None], [len(gradients)])
    return factor if factor.dampings[0] else None
