"""The calibration inputs of one block."""

from dataclasses import dataclass

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.fisher.gradients import FisherGradients
from qtool.methods.statistics.source import Flow
from qtool.model.block import Call
from qtool.model.streaming.store import ActivationStore


@dataclass(frozen=True)
class Calibration:
    probe: Call
    """A short input, for tracing the block and for testing that a transform keeps its function."""
    float_stream: Flow
    scratch: ActivationStore
    seed: int
    fisher: FisherGradients | None = None
    """The Fisher gradients from the backward pass, which only a language model can have."""
    process_group: ProcessGroup = SINGLE_PROCESS
    """The job's processes. The streams carry only this process's share of the data."""
