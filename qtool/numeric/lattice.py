"""Describes an i-quant's codebook, onto whose entries runs of eight weights are rounded."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

RUN = 8


class Signs(IntEnum):
    NONE = 0
    """No sign bits are stored, because the codebook's entries are signed."""
    FREE = 1
    EVEN = 2
    """Each run of eight weights must have an even number of minus signs."""


class IQuantCodebook(NamedTuple):
    entries: Tensor
    """The codebook as [entries, 8], or as [entries, 4] if each half of a run of eight weights takes one entry."""
    signs: Signs
