"""Builds YAQA's Hessian over each layer's outputs: the covariance of the Fisher gradients there."""

from collections.abc import Mapping

from torch import Tensor

from qtool.methods.cholesky import DenseFactor
from qtool.methods.damping import ClippedHessianStats, damped_factor
from qtool.methods.fisher.gradients import FisherGradients, tempered
from qtool.methods.stack import stacked
from qtool.model.block import Block
from qtool.model.trace import BlockGraph
from qtool.numeric.format import Format
from qtool.numeric.products import Gram


def output_factors(
    fisher: FisherGradients,
    block: Block,
    graph: BlockGraph,
    formats: Mapping[str, Format],
    divisors: Mapping[str, Tensor],
) -> dict[str, DenseFactor]:
    """Returns each layer's factorized output Hessian. `divisors` are what the transforms divided its outputs by."""
    sharing = {layer.name: [layer] for input_group in graph.input_groups for layer in input_group}
    for module, sets in graph.experts.items():  # its experts' last layers all add to its output
        sharing[module] = [input_group[0] for input_group in sets if input_group[0].ends_an_expert]
    by_row = {name for name, format in formats.items() if format.group_rows == 1}
    rounded = {module: [layer for layer in layers if layer.name in by_row] for module, layers in sharing.items()}
    by_width: dict[int, list[str]] = {}
    for module, layers in rounded.items():
        if layers and fisher.has_gradients(module):
            by_width.setdefault(layers[0].rows, []).append(module)
    factors: dict[str, DenseFactor] = {}
    for modules in by_width.values():
        device = block.tensors[rounded[modules[0]][0].weight_key].device
        grams = (_gram(fisher.gradients(module, device), divisors.get(module, 1)) for module in modules)
        hessians, tokens, clipped = zip(*grams, strict=True)
        for module, factor in zip(modules, damped_factor(stacked(hessians), tokens, clipped).apart(), strict=True):
            factors |= {layer.name: factor for layer in rounded[module] if factor.dampings[0]}
    return factors


def _gram(gradients: Tensor, divisors: Tensor | int) -> tuple[Tensor, int, ClippedHessianStats]:
    gram = Gram(gradients.shape[1], gradients.device)
    rows = tempered(gradients.float() * divisors)
    gram.add(rows)
    return gram.total(), gram.rows, ClippedHessianStats.of(rows)
