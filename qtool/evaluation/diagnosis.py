"""Finds quantized layers whose weight error is too large to come from rounding."""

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
"""A layer is suspect above this multiple of the median error. Zero points that are one off give over 3x RTN's error."""
_NEGLIGIBLE = 0.004  # the relative error of storing a rescaled weight in bf16


def rounding_errors(weight: Tensor, decoded: Tensor, format: Format) -> tuple[float, float]:
    """Returns the relative errors of `decoded` and of RTN against `weight`, allowing for row and column scales."""
    fitted = weight.float()
    for _ in range(4):
        fitted = without_gains(decoded, without_gains(decoded.T, fitted.T).T)
    size = decoded.norm().clamp(min=SMALLEST_NORMAL)
    rounded = format.quantize(fitted.contiguous()).decode()
    return float((decoded - fitted).norm() / size), float((rounded - fitted).norm() / size)


def suspect_layers(weights: Weights, written: Written) -> dict[str, float]:
    """Returns the layers with outlying weight error, worst first, each with its error as a multiple of RTN's."""
    excesses = {}
    for layer, format in tracked("Diagnosing", list(written.packed.values())):
        rows = spread(layer.rows, _SAMPLED_ROWS) if format.group_rows == 1 else slice(None)
        weight, decoded = (layer.oriented(read(layer.weight_key))[rows] for read in (weights, written.weights))
        found, plain = rounding_errors(weight, decoded, format)
        lost_altogether = bool(weight.any()) and not decoded.any()
        excesses[layer.name] = (1.0 if lost_altogether else found) / max(plain, _NEGLIGIBLE)
    limit = _SUSPECT * max(1.0, median(excesses.values()))
    return {name: excess for name, excess in sorted(excesses.items(), key=lambda item: -item[1]) if excess > limit}
