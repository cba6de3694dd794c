"""The interfaces through which rounding gets its activations and statistics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.log import Log
from qtool.methods.statistics.statistics import Statistics
from qtool.model.block import Block, Call
from qtool.model.layers import Layer
from qtool.numeric.format import Quantized

InputGroup = tuple[Layer, ...]
"""Layers that read the same input, as q, k and v do."""


class Flow(Protocol):
    """The micro-batches that wait at a block's input. Only the loop over the blocks can advance them."""

    @property
    def batches(self) -> range: ...

    def call(self, batch: int) -> Call: ...

    def prepared(self, block: Block) -> Block:
        """Returns the block in the dtype of the calls."""

    def keep_outputs(self, run: Callable[[int, Call], Any]) -> None:
        """Calls `run` on each micro-batch, and stores the result as the block's output."""


class StatisticsSource:
    """Supplies the statistics for rounding one block of one model. This base class has none, as in a data-free run."""

    input_groups: Sequence[InputGroup] = ()
    """The groups of layers that the source may have statistics for, in the order of the data flow."""
    process_group: ProcessGroup = SINGLE_PROCESS

    @property
    def has_data(self) -> bool:
        """True if a layer without statistics is one that the calibration data missed."""
        return bool(self.input_groups)

    def statistics(self, groups: Sequence[InputGroup], rounded: Mapping[str, Quantized], log: Log) -> list[Statistics]:
        """Returns statistics for each group, or an empty list if no data reached them.

        `groups` is one group of dense layers, or the same group of several experts. `rounded` has the finished layers.
        """
        return []

    def propagate(self, rounded: Mapping[str, Quantized]) -> None:
        """Runs the quantized model's activations through the finished block, if the source keeps any."""
