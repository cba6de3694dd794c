"""A fixed table, onto whose entries runs of eight weights are rounded."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

RUN = 8


class Signs(IntEnum):
    NONE = 0
    """The entries have their own."""
    FREE = 1
    EVEN = 2
    """A run has an even number of minus signs."""


@dataclass(frozen=True)
class Lattice:
    entries: Tensor
    """[8, entries], or [4, entries] where each half of a run takes one."""
    signs: Signs
