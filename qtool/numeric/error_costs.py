"""Scales errors so that searches can sum them as integers, where the order of a sum cannot change the winner."""

from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL

ERROR_UNITS = 2.0**20
"""The integer cost of a squared error of one quantization step, in a group's most important column."""
ERROR_CAP = 30 * ERROR_UNITS


def error_costs(importance: Tensor) -> Tensor:
    return importance / importance.amax(-1, keepdim=True).clamp(min=SMALLEST_NORMAL) * ERROR_UNITS
