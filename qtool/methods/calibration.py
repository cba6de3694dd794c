"""The data that flows into a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from qtool.common.team import ALONE, Team
from qtool.methods.guide import Guide
from qtool.model.block import Block, Call
from qtool.model.store import ActivationStore


class Flow(Protocol):
    """Micro-batches waiting at a block."""

    @property
    def batches(self) -> range: ...

    def call(self, batch: int) -> Call: ...

    def prepared(self, block: Block) -> Block:
        """The block in the dtype of the calls."""

    def advance_with(self, run: Callable[[int, Call], Any]) -> None:
        """Move on to the next block, with what `run` gives for each micro-batch."""


@dataclass(frozen=True)
class Calibration:
    probe: Call
    """A short input, for tracing the block and for testing that a transform keeps its function."""
    float_stream: Flow
    quantized_stream: Flow | None
    """Through the earlier blocks as they were rounded. None unless a stage needs it."""
    scratch: ActivationStore
    seed: int
    guide: Guide | None = None
    """Only a language model can have one."""
    team: Team = ALONE
    """The streams carry only this process's share of the data."""
