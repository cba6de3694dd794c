"""A recipe's stages, and what they need together."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qtool.methods.stage import Needs, Rounding, Stage, Transform
from qtool.model.structure.sizes import Memory, Sizes

_RECORDED_HIDDEN_STATES = 8
"""Outputs of the block and of its parts, as both streams have them."""


@dataclass(frozen=True)
class Pipeline:
    transforms: Sequence[Transform]
    rounding: Rounding
    has_static_scales: bool
    uses_yaqa: bool

    def __post_init__(self) -> None:
        if Needs.INPUT_SAMPLES in self.rounding.needs or not all(transform.needs for transform in self.transforms):
            raise TypeError("A rounding cannot have INPUT_SAMPLES among its `needs`, and a transform must have some.")

    @property
    def stages(self) -> list[Stage]:
        return [*self.transforms, self.rounding]

    @property
    def needs(self) -> Needs:
        for_scales = Needs.INPUT_SAMPLES if self.has_static_scales else Needs.NOTHING
        return reduce(operator.or_, (stage.needs for stage in self.stages), for_scales)

    @property
    def needs_data(self) -> bool:
        return self.needs != Needs.NOTHING

    @property
    def compensates(self) -> bool:
        return self.rounding.compensates()

    def memory(self, sizes: Sizes) -> Memory:
        """While it calibrates."""
        peaks = [Memory(sizes.calibrating_bytes, sizes.stream_bytes), *(stage.memory(sizes) for stage in self.stages)]
        if self.compensates:
            held_out_hessian = 4 * sizes.most_inputs**2
            layer_inputs = sum({layer.columns for layer in sizes.layers})
            recorded_width = layer_inputs + _RECORDED_HIDDEN_STATES * sizes.hidden_size
            recorded = sizes.total_tokens * recorded_width * sizes.compute_dtype.itemsize
            peaks.append(Memory(sizes.calibrating_bytes + held_out_hessian, 2 * sizes.stream_bytes + recorded))
        return Memory(max(peak.working for peak in peaks), max(peak.stored for peak in peaks))
