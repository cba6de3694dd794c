"""Describes the scales that GPTQ tries for a group of columns, in plain numbers that every kernel can take."""

from typing import NamedTuple

LANES = 32
"""The number of matrix rows that the CPU kernels round at once."""


class ScaleLimits(NamedTuple):
    """The scales that a format can store: a count of its step, from 1 to `most_count`, with a short mantissa."""

    most_count: float = 0.0
    splitter: float = 1.0
    """2 to the power of the fp32 mantissa bits that are not stored, plus one. Veltkamp's split drops those bits."""
    pace: float = 0.0
    """The relative size of one move of the scale. A move is at least one count."""
    zero: float = 0.0
    """The level that stands for zero in a symmetric format."""
    has_minimum: bool = False
    minimum_pace: float = 0.0
    """The size of one move of the minimum, as a share of the scale."""
    with_feedback: bool = False
    """True if each candidate is scored with GPTQ's feedback inside the group, and not by RTN. That takes longer."""


class ScaleSearch(NamedTuple):
    moves: tuple[tuple[int, int], ...] = ()
    """The candidates: a move of the scale, with a sign or with a move of the minimum. A fixed grid has none."""
    limits: ScaleLimits = ScaleLimits()
