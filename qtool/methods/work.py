"""What the stages work on: a block, and the data that flows into it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from qtool.model.block import Block, Call
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore
from qtool.numeric.format import Format, Quantized

UNREACHED = "rounded without data, since the calibration data never reached it"


class Stages(Protocol):
    """What a recipe says of the algorithms."""

    @property
    def transforms(self) -> Sequence[str]: ...

    @property
    def two_sided(self) -> bool: ...

    @property
    def tuning_steps(self) -> int: ...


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
class Log:
    """What was done to each layer, for the report."""

    notes: dict[str, list[str]] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    """The layers that got a plainer rounding than the recipe asked for."""

    def note(self, names: Collection[str], text: str, *, fallback: bool = False) -> None:
        for name in names:
            logging.getLogger("qtool").debug("%s: %s", name, text)
            self.notes.setdefault(name, []).append(text)
        self.fallbacks += names if fallback else ()

    def about(self, layer: str | None) -> str | None:
        return "; ".join(self.notes.get(layer or "", ())) or None


@dataclass
class Work:
    """A block on its way through the stages."""

    block: Block
    layers: dict[str, Layer]
    formats: Mapping[str, Format]
    log: Log = field(default_factory=Log)
    hessians: dict[str, Tensor] = field(default_factory=dict)
    rescaled: bool = False
    """Whether channels inside the block now differ from the float model's by a gain."""

    def matrix(self, layer: Layer) -> Tensor:
        return layer.oriented(self.block.tensors[layer.weight_key]).detach().float().contiguous()

    def decoded(self, block: Block, rounded: Mapping[str, Quantized]) -> Block:
        """`block` with the values that some of its layers were rounded to."""
        changed = {}
        for name, quantized in rounded.items():
            key = self.layers[name].weight_key
            changed[key] = self.layers[name].oriented(quantized.decode()).to(block.tensors[key].dtype).contiguous()
        return block.with_tensors(changed)
