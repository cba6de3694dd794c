"""What the stages work on: a block, and the data that flows into it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from qtool.model.block import Block, Call
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore
from qtool.numeric.format import Format

UNREACHED = "rounded without data, since the calibration data never reached it"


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
    """A short input, for experiments."""
    exact: Flow
    rounded: Flow | None
    """Through the blocks as they were rounded. Only compensated rounding has it."""
    scratch: ActivationStore
    seed: int


@dataclass
class Work:
    """A block on its way through the stages."""

    block: Block
    layers: dict[str, Layer]
    formats: Mapping[str, Format]
    hessians: dict[str, Tensor] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    """What was done to each layer, for the report."""
    rescaled: bool = False
    """Whether channels inside the block now differ from the float model's by a gain."""

    def note(self, names: "list[str] | Mapping[str, object]", text: str) -> None:
        for name in names:
            self.notes.setdefault(name, []).append(text)

    def matrix(self, layer: Layer) -> Tensor:
        return layer.oriented(self.block.tensors[layer.weight_key]).detach().float().contiguous()
