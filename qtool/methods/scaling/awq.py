"""AWQ's scaling (Lin et al.): widen the input channels that carry large activations, so they round more finely.

A candidate s loses D = W - Q(W s) / s, and its output error is tr(D H Dᵀ). The search thus runs no forward pass,
and its cost does not depend on the number of tokens.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qtool.methods.log import Log
from qtool.methods.stage import BlockStatistics, Needs, Transform, Transformed
from qtool.model.block import Block
from qtool.model.folds import Fold, find_folds, same_function
from qtool.numeric.constants import constants
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.products import linear
from qtool.numeric.sampling import spread

_STEPS = 20
_COARSE_STRIDE = 3
_NEAR = (-1, 1)
_SAMPLED_ROWS = 256  # rows sampled for the search over alpha
_OUTLIER_OVER_USUAL_PEAK = 2
_WEIGHTS_THAT_AN_OUTLIER_COARSENS = 16
_BITS_THAT_BEAR_AN_OUTLIER = 4  # from here up, holding back the columns with outlier weights raised the KL

Samples = list[tuple[Tensor, int, Format]]
"""For each layer that a scale applies to: sampled rows, the number of rows that each stands for, and its format."""


class AwqScaling(Transform):
    needs = Needs.HESSIANS
    wording = "AWQ scales with exponent {:g}"

    def apply(
        self, block: Block, formats: Mapping[str, Format], statistics: BlockStatistics, log: Log
    ) -> Transformed | None:
        notes = dict.fromkeys(statistics.importance, "not scaled: nothing before it can absorb a scale")
        scaled = block
        applied = {}
        divisors = dict[str, Tensor]()
        folds = find_folds(block, statistics.graph, statistics.probe, statistics.seed)
        folds = [fold for fold in folds if fold.consumers[0].name in statistics.importance]
        folds = [fold for fold in folds if not any(key in statistics.frozen for key in fold.keys)]
        found = [self.search(block, fold, _samples(block, formats, fold), statistics) for fold in folds]
        figures = torch.stack([figure for _, figure in found]).tolist() if found else []
        for fold, (scales, _), figure in zip(folds, found, figures, strict=True):
            names = tuple(layer.name for layer in fold.consumers)
            if figure:
                applied[names] = fold.storable(block, scales)
                scaled = fold.apply(scaled, applied[names])
                divisors[fold.producer] = divisors.get(fold.producer, 1) * fold.divisors(scaled, applied[names])
                notes |= dict.fromkeys(names, f"{self.wording.format(figure)}, folded into {fold.producer}")
            else:
                notes |= dict.fromkeys(names, "not scaled: it rounds best with no AWQ scales")
        # The real scales reach further than those that tested each fold, and may meet a clamp that they did not.
        holds = bool(applied) and same_function(block, scaled, statistics.probe)
        if not holds:
            notes |= {name: "not scaled: it would have changed the output" for names in applied for name in names}
        for name, note in notes.items():
            log.note([name], note)
        return Transformed(scaled, {names[0]: scales for names, scales in applied.items()}, divisors) if holds else None

    def search(self, block: Block, fold: Fold, samples: Samples, statistics: BlockStatistics) -> tuple[Tensor, Tensor]:
        """Returns the best channel scales, and the figure for the report's note, which is 0 if no scales help."""
        name = fold.consumers[0].name
        importance = statistics.importance[name]
        hessian = statistics.hessians.get(name)

        def cost(error: Tensor) -> Tensor:
            return error.square_().sum(0) @ importance if hessian is None else linear(error, hessian).mul_(error).sum()

        is_coarse = any(format.bits < _BITS_THAT_BEAR_AN_OUTLIER for _, _, format in samples)
        energy = importance / _cost_of_widening(block, fold) if is_coarse else importance
        return _search(fold.shared(energy), samples, importance, cost)


def _cost_of_widening(block: Block, fold: Fold) -> Tensor:
    """Returns the cost of scaling up each column, relative to a typical one: an outlier sets its whole group's step."""
    # Outlier weights are in a few rows, which the search's sample would miss.
    costs = []
    for layer in fold.consumers:
        weight = layer.oriented(block.tensors[layer.weight_key])
        peaks = torch.maximum(weight.amax(0), -weight.amin(0)).float()
        excess = (peaks.square() - (_OUTLIER_OVER_USUAL_PEAK * peaks.sort().values[len(peaks) // 2]) ** 2).clamp(min=0)
        column_energy = torch.linalg.vector_norm(weight, dtype=torch.float32) ** 2 / len(peaks)
        costs.append(1 + _WEIGHTS_THAT_AN_OUTLIER_COARSENS * excess / column_energy.clamp(min=SMALLEST_NORMAL))
    return torch.stack(costs).mean(0)


def _search(
    energy: Tensor, samples: Samples, importance: Tensor, cost: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns the power of `energy` whose scales cost least, and its exponent, which is 0 if scaling does not help."""
    # The floor keeps a dead channel from stretching the range of the scales.
    floor = torch.maximum(energy.median() * 1e-2, energy.max() * 1e-8).clamp(min=SMALLEST_NORMAL)
    sizes = energy.maximum(floor).sqrt()
    sizes /= sizes.log().mean().exp()

    def output_error(step: Tensor) -> Tensor:
        scales = sizes ** (step / _STEPS)
        total = sizes.new_zeros(())
        for rows, stride, format in samples:
            scaled = rows * scales
            error = format.residual(scaled, format.fit(scaled, importance / scales.square()))
            total += stride * cost(error.div_(scales))
        return total.nan_to_num(torch.inf)

    # The steps stay on the device, so that nothing here waits for it.
    steps = torch.arange(0, _STEPS, _COARSE_STRIDE, dtype=torch.float32, device=sizes.device)
    errors = torch.stack([output_error(step) for step in steps])
    near = (steps.gather(0, errors.argmin()[None]) + constants(_NEAR, sizes.device)).abs()
    errors = torch.cat([errors, torch.stack([output_error(step) for step in near])])
    step = torch.cat([steps, near]).gather(0, errors.argmin()[None])[0]
    return sizes ** (step / _STEPS), step / _STEPS


def _samples(block: Block, formats: Mapping[str, Format], fold: Fold) -> Samples:
    samples = []
    for layer in fold.consumers:
        if layer.name in formats:
            rows = spread(layer.rows, _SAMPLED_ROWS)
            weight = layer.oriented(block.tensors[layer.weight_key])
            samples.append((weight[rows].float().contiguous(), rows.step, formats[layer.name]))
    return samples
