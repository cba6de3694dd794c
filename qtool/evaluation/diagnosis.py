"""Whether a quantized matrix can have come from a float one by rounding."""

from statistics import median

from torch import Tensor

from qtool.common.progress import tracked
from qtool.model.folds import without_gains
from qtool.model.structure.outline import Weights
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.sampling import spread
from qtool.outputs.written import Written

_SAMPLED_ROWS = 1024
_SUSPECT = 2.0
"""Times the median layer's excess. Zero points that are one step off give over three times plain rounding's error."""
_NEGLIGIBLE = 0.004
"""What storing a rescaled weight in bf16 may lose."""


def weight_gaps(weight: Tensor, decoded: Tensor, format: Format) -> tuple[float, float]:
    """How far `decoded` is from `weight`, and how far plain rounding would be, allowing gains on rows and columns."""
    fitted = weight.float()
    for _ in range(4):
        fitted = without_gains(decoded, without_gains(decoded.T, fitted.T).T)
    size = decoded.norm().clamp(min=SMALLEST_NORMAL)
    rounded = format.quantize(fitted.contiguous()).decode()
    return float((decoded - fitted).norm() / size), float((rounded - fitted).norm() / size)


def suspect_layers(weights: Weights, written: Written) -> dict[str, float]:
    """The layers that stand out, worst first, each with its error as a multiple of plain rounding's."""
    excesses = {}
    for layer, format in tracked("Diagnosing", list(written.packed.values())):
        rows = spread(layer.rows, _SAMPLED_ROWS) if format.group_rows == 1 else slice(None)
        weight, decoded = (layer.oriented(read(layer.weight_key))[rows] for read in (weights, written.weights))
        found, plain = weight_gaps(weight, decoded, format)
        lost_altogether = bool(weight.any()) and not decoded.any()
        excesses[layer.name] = (1.0 if lost_altogether else found) / max(plain, _NEGLIGIBLE)
    limit = _SUSPECT * max(1.0, median(excesses.values()))
    return {name: excess for name, excess in sorted(excesses.items(), key=lambda item: -item[1]) if excess > limit}
