"""The two kinds of stage. Each takes weights and statistics, and returns weights. None of them runs the data."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import ClassVar, NamedTuple

from torch import Tensor

from qtool.methods.log import Log
from qtool.methods.stack import Stack
from qtool.methods.statistics.samples import Sample
from qtool.methods.statistics.statistics import Statistics
from qtool.model.block import Block, Call
from qtool.model.layers import Layer
from qtool.model.serving import Serving
from qtool.model.structure.sizes import Memory, Sizes
from qtool.model.trace import BlockGraph
from qtool.numeric.format import Format, Quantized


class Needs(Flag):
    """The statistics that a stage asks for. With any of them, a job calibrates."""

    NOTHING = 0
    HESSIANS = auto()
    """XᵀX of each layer's inputs in the float model, and the importance of its columns."""
    INPUT_SAMPLES = auto()
    """Some of those inputs themselves. Only a transform can have them."""
    QUANTIZED_INPUTS = auto()
    """XᵀX of the inputs as they come through the layers that are already rounded, and the error that they carry."""


class Stage:
    needs: ClassVar[Needs]

    def memory(self, sizes: Sizes) -> Memory:
        """Its peak on the largest block. The plan counts the block, its statistics and one matrix's rounding anyway."""
        return Memory(0)


class BlockStatistics(NamedTuple):
    graph: BlockGraph
    probe: Call
    """A short input, for testing that the block still computes what it did."""
    seed: int
    importance: Mapping[str, Tensor]
    """What an error in each of a layer's columns costs, with the rounding that follows."""
    hessians: Mapping[str, Tensor]
    """Empty where that rounding compensates: it makes up for what the columns have in common."""
    input_samples: Mapping[str, Sample]
    """By the first of the layers that read one input."""
    frozen: Collection[str] = ()
    """The keys of the tensors that a transform must leave as they are."""


class Transformed(NamedTuple):
    block: Block
    input_divisors: Mapping[str, Tensor] = {}
    """What the input channels are now divided by, for the first of the layers that read one input."""
    output_divisors: Mapping[str, Tensor] = {}
    """The same for the output channels of a module."""


class Transform(Stage, ABC):
    """Changes a block's float weights so that they round better, and keeps its function."""

    @abstractmethod
    def apply(
        self, block: Block, formats: Mapping[str, Format], statistics: BlockStatistics, log: Log
    ) -> Transformed | None:
        """None leaves the block as it is. `formats` has the layers that will be rounded."""


class Rounding(Stage, ABC):
    """Unless it needs nothing, it is given only the blocks' linear layers that the data reaches.

    The others and the embeddings are rounded to nearest. With `QUANTIZED_INPUTS`, the head gets GPTQ.
    """

    takes_output_factors: ClassVar[bool] = False
    """Whether it can round with YAQA."""

    @classmethod
    def compensates(cls) -> bool:
        return Needs.QUANTIZED_INPUTS in cls.needs

    @abstractmethod
    def round(self, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log) -> dict[str, Quantized]:
        """Every matrix of the stacks, by name, as its format's `quantize` gives it.

        Matrix i of each stack reads the same input, as q, k and v do, and `statistics[i].hessian` is of that
        input. `statistics[i]` is None only for a rounding that needs nothing.
        """


@dataclass(frozen=True)
class RoundedBlock:
    block: Block
    """In floats, as the transforms left it."""
    layers: Mapping[str, Layer]
    rounded: Mapping[str, Quantized]
    """Codes and grids by layer. They know no layout: writers pack them."""
    serving: Serving
    """What the server will round as the block runs, with the scales to store."""
    rescaled: bool = False
    """Whether channels inside the block now differ from the float model's by a gain."""

    def decoded(self, names: Collection[str]) -> Block:
        """The block as it will run, with the rounded values of these layers."""
        changed = {}
        for name in names:
            layer = self.layers[name]
            dtype = self.block.tensors[layer.weight_key].dtype
            changed[layer.weight_key] = layer.oriented(self.rounded[name].decode()).to(dtype).contiguous()
        return self.block.with_tensors(changed).with_serving(self.serving)
