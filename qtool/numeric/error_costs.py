"""Searches add up their errors as integers, so that the order of a sum cannot change which candidate wins."""

from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL

ERROR_UNITS = 2.0**20
"""A squared error of one step, in the group's most important column, counts this much."""
ERROR_CAP = 30 * ERROR_UNITS


def error_costs(importance: Tensor) -> Tensor:
    return importance / importance.amax(-1, keepdim=True).clamp(min=SMALLEST_NORMAL) * ERROR_UNITS
