"""YAQA's Hessian over each layer's outputs: the covariance of the guide's gradients there."""

from collections.abc import Mapping

from torch import Tensor

from qtool.methods.cholesky import Factor
from qtool.methods.damping import Ordinary, damped_factor
from qtool.methods.fisher.guide import Guide, tempered
from qtool.methods.stack import stacked
from qtool.model.block import Block
from qtool.model.layers import Layer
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
    rounded = {module: [layer for layer in layers if _takes_yaqa(layer, formats)] for module, layers in sharing.items()}
    by_width: dict[int, list[str]] = {}
    for module, layers in rounded.items():
        if layers and guide.has_gradients(module):
            by_width.setdefault(layers[0].rows, []).append(module)
    factors: dict[str, Factor] = {}
    for modules in by_width.values():
        device = block.tensors[rounded[modules[0]][0].weight_key].device
        grams = (_gram(guide.gradients(module, device), divisors.get(module, 1)) for module in modules)
        hessians, tokens, ordinary = zip(*grams, strict=True)
        for module, factor in zip(modules, damped_factor(stacked(hessians), tokens, ordinary).apart(), strict=True):
            factors |= {layer.name: factor for layer in rounded[module] if factor.dampings[0]}
    return factors


def _takes_yaqa(layer: Layer, formats: Mapping[str, Format]) -> bool:
    return layer.name in formats and formats[layer.name].group_rows == 1


def _gram(gradients: Tensor, divisors: Tensor | int) -> tuple[Tensor, int, Ordinary]:
    gram = Gram(gradients.shape[1], gradients.device)
    rows = tempered(gradients.float() * divisors)
    gram.add(rows)
    return gram.total(), gram.rows, Ordinary.of(rows)
