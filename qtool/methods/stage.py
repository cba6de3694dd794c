"""What every stage is: an object that says what it needs and what memory it takes, and takes a block one step on."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from qtool.methods.calibration import Calibration
from qtool.methods.gptq import Dampings, Factor
from qtool.methods.log import Log
from qtool.methods.two_streams import FloatRecord, TwoStreams
from qtool.model.block import Block
from qtool.model.effort import Effort, Workload
from qtool.model.layers import Layer, fused_sets
from qtool.model.serving import Serving
from qtool.model.sizes import Memory, Sizes
from qtool.model.trace import Wiring, trace_wiring
from qtool.numeric.format import Format, Quantized


class Needs(Flag):
    NOTHING = 0
    DATA = auto()
    """Calibration inputs, carried through the float model."""
    HESSIANS = auto()
    """XᵀX of each layer's inputs, in `BlockState.hessians`."""
    QUANTIZED_STREAM = auto()
    """The inputs carried through the blocks as they were rounded, too."""
    FLOAT_OUTPUTS = auto()
    """What the float block returns, in `BlockState.streams`."""
    WAITING_STREAM = auto()
    """The float stream still waiting at the block when the stage runs."""


class Settings(Protocol):
    """What a recipe says of the algorithms."""

    @property
    def has_static_scales(self) -> bool: ...

    @property
    def transforms(self) -> Sequence[str]: ...

    @property
    def rounding(self) -> str: ...

    @property
    def two_sided(self) -> bool | None: ...

    @property
    def uses_yaqa(self) -> bool: ...

    @property
    def is_guided(self) -> bool: ...

    @property
    def refinements(self) -> Sequence[str]: ...

    @property
    def tuning_steps(self) -> int: ...


class Server(NamedTuple):
    """What the program that will run the model asks of its scales."""

    fused: Sequence[tuple[str, ...]] = ()
    """Siblings that it joins into one matrix, by the last part of their names."""
    cached: Collection[str] = ()
    """The attention modules whose keys and values it keeps in FP8."""
    scale_dtype: torch.dtype = torch.float32


@dataclass
class Shared:
    """What the models of a set work out once for a block, by whichever of them comes first."""

    waiting: int
    """The models that have not yet been rounded, the present one among them."""
    float_record: FloatRecord | None = None
    dampings: dict[str, Dampings] = field(default_factory=dict)
    """By the first of the layers that read one input."""


@dataclass(frozen=True)
class BlockTask:
    """What every stage is given, and none changes."""

    original: Block
    layers: Mapping[str, Layer]
    formats: Mapping[str, Format]
    """Of the layers to round. It may name those of other blocks too."""
    needs: Needs
    """Of all the stages together."""
    calibration: Calibration | None
    log: Log
    server: Server
    shared: Shared

    @property
    def data(self) -> Calibration:
        assert self.calibration, "a stage that reads data must say so in its `needs`"
        return self.calibration

    @cached_property
    def wiring(self) -> Wiring:
        return trace_wiring(self.original, self.layers, self.data.probe)

    def with_shared_scales(self, block: Block) -> "BlockTask":
        """With the scale fixed that each set of joined layers shares, for the weights as `block` has them."""
        held = (key.removesuffix(".weight") for key in block.tensors)
        sharing = [name for name in held if name in self.formats and self.formats[name].shares_a_scale]
        fixed: dict[str, Format] = {}
        for names in fused_sets(sharing, self.server.fused):
            peak = max(float(block.tensors[self.layers[name].weight_key].abs().max()) for name in names)
            fixed |= {name: self.formats[name].for_peak(peak) for name in names}
        return replace(self, formats={**self.formats, **fixed}) if fixed else self

    def matrices(self, block: Block, layers: Iterable[Layer]) -> dict[str, Tensor]:
        """The fp32 weights [rows, columns] of those of `layers` that are to be rounded."""
        wanted = (layer for layer in layers if layer.name in self.formats)
        return {
            layer.name: layer.oriented(block.tensors[layer.weight_key]).detach().float().contiguous()
            for layer in wanted
        }

    def decoded(self, block: Block, rounded: Mapping[str, Quantized]) -> Block:
        """`block` with the values that some of its layers were rounded to."""
        changed = {}
        for name, quantized in rounded.items():
            key = self.layers[name].weight_key
            changed[key] = self.layers[name].oriented(quantized.decode()).to(block.tensors[key].dtype).contiguous()
        return block.with_tensors(changed)


@dataclass(frozen=True)
class BlockState:
    """What one stage hands to the next."""

    block: Block
    """In floats, as the transforms and refinements left it."""
    rounded: Mapping[str, Quantized] = field(default_factory=dict)
    """Codes and grids by layer. They know no layout: writers pack them."""
    hessians: dict[str, Tensor] = field(default_factory=dict)
    output_factors: Mapping[str, Factor] = field(default_factory=dict)
    """YAQA's Hessians over each layer's outputs."""
    output_divisors: Mapping[str, Tensor] = field(default_factory=dict)
    """What the transforms have divided a module's outputs by."""
    streams: TwoStreams | None = None
    serving: Serving = field(default_factory=dict)
    """What the server will round as the block runs, with the scales to store."""
    rescaled: bool = False
    """Whether channels inside the block now differ from the float model's by a gain."""


@dataclass(frozen=True)
class Stage(ABC):
    settings: Settings

    needs: ClassVar[Needs]

    @abstractmethod
    def memory(self, sizes: Sizes) -> Memory:
        """At its peak, on the largest block."""

    def effort(self, work: Workload) -> Effort:
        """On one block, for the plan's estimate of the time."""
        return Effort()

    def prepare(self, task: BlockTask, state: BlockState) -> BlockState:
        """Before any stage runs, while the float stream is sure to be waiting at this block."""
        return state

    @abstractmethod
    def run(self, task: BlockTask, state: BlockState) -> BlockState: ...
