"""The interfaces of transforms and roundings. Each takes weights and statistics, returns weights, and runs no data."""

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
    """A sample of each layer's input vectors. Only a transform can ask for it."""
    QUANTIZED_INPUTS = auto()
    """XᵀX of the inputs as they come through the layers that are already rounded, and the error that they carry."""
    MODEL_STATISTICS = auto()
    """The float model's low-rank Hessians, which are measured before any rounding or come from a file."""


class Stage:
    needs: ClassVar[Needs]

    def memory(self, sizes: Sizes) -> Memory:
        """Estimates the stage's peak memory. The plan already counts a block, its statistics and rounding a matrix."""
        return Memory(0)


class BlockStatistics(NamedTuple):
    graph: BlockGraph
    probe: Call
    """A short input, for testing that the block still computes what it did."""
    seed: int
    importance: Mapping[str, Tensor]
    """The cost of an error in each of a layer's columns, like an imatrix, under the rounding that follows."""
    hessians: Mapping[str, Tensor]
    """Each layer's XᵀX. It is empty before GPTQ, which compensates for correlations between columns itself."""
    input_samples: Mapping[str, Sample]
    """Sampled inputs, by the name of the first of the layers that share them."""
    frozen: Collection[str] = ()
    """The keys of the tensors that a transform must leave as they are."""


class Transformed(NamedTuple):
    block: Block
    input_divisors: Mapping[str, Tensor] = {}
    """The divisors of the input channels, by the name of the first of the layers that share the input."""
    output_divisors: Mapping[str, Tensor] = {}
    """The divisors of each module's output channels."""


class Transform(Stage, ABC):
    """Changes a block's float weights so that they round better, and keeps its function."""

    @abstractmethod
    def apply(
        self, block: Block, formats: Mapping[str, Format], statistics: BlockStatistics, log: Log
    ) -> Transformed | None:
        """Returns the transformed block, or None for no change. `formats` has the layers that will be rounded."""


class Rounding(Stage, ABC):
    """Quantizes weight matrices. Unless it needs no data, it gets only the blocks' linear layers that the data reaches.

    The others and the embeddings get RTN. With `QUANTIZED_INPUTS` the head gets GPTQ, and with
    `MODEL_STATISTICS` it gets this rounding.
    """

    takes_output_factors: ClassVar[bool] = False
    """True if the rounding supports YAQA."""
    takes_sketches: ClassVar[bool] = False
    """True if the widest layers' statistics may have a low-rank Hessian in place of the full one."""

    @classmethod
    def compensates(cls) -> bool:
        return Needs.QUANTIZED_INPUTS in cls.needs

    @abstractmethod
    def round(self, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log) -> dict[str, Quantized]:
        """Returns every matrix of the stacks by name, as its format's `quantize` gives it.

        Matrix i of each stack reads the same input, as q, k and v do, and `statistics[i].hessian` is of that
        input. `statistics[i]` is None only for a rounding that needs nothing.
        """


@dataclass(frozen=True)
class RoundedBlock:
    block: Block
    """The float block, as the transforms left it."""
    layers: Mapping[str, Layer]
    rounded: Mapping[str, Quantized]
    """The codes and grids of each rounded layer. They are independent of the layout that will pack them."""
    serving: Serving
    """The inputs and KV caches that a server will round as the block runs, with the scales to store."""
    rescaled: bool = False
    """True if a transform has rescaled channels inside the block."""

    def decoded(self, names: Collection[str]) -> Block:
        """Returns the block as it will run, with the rounded values of these layers."""
        changed = {}
        for name in names:
            layer = self.layers[name]
            dtype = self.block.tensors[layer.weight_key].dtype
            changed[layer.weight_key] = layer.oriented(self.rounded[name].decode()).to(dtype).contiguous()
        return self.block.with_tensors(changed).with_serving(self.serving)
