"""The data that flows into a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.fisher.gradients import FisherGradients
from qtool.model.block import Block, Call
from qtool.model.streaming.store import ActivationStore


class Flow(Protocol):
    """Micro-batches waiting at a block. Only the loop over the blocks can move them on."""

    @property
    def batches(self) -> range: ...

    def call(self, batch: int) -> Call: ...

    def prepared(self, block: Block) -> Block:
        """The block in the dtype of the calls."""

    def keep_outputs(self, run: Callable[[int, Call], Any]) -> None:
        """What `run` gives for each micro-batch is the block's output."""


@dataclass(frozen=True)
class Calibration:
    probe: Call
    """A short input, for tracing the block and for testing that a transform keeps its function."""
    float_stream: Flow
    scratch: ActivationStore
    seed: int
    fisher: FisherGradients | None = None
    """Only a language model can have one."""
    process_group: ProcessGroup = SINGLE_PROCESS
    """The streams carry only this process's part of the data."""
