"""Combines a recipe's transforms and rounding, with the statistics and the memory that they need."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qtool.methods.stage import Needs, Rounding, Stage, Transform
from qtool.model.structure.sizes import Memory, Sizes

_COPIES_OF_A_MATRIX = 3  # while it is rounded
_RECORDED_HIDDEN_STATES = 8  # outputs of the block and of its parts, in both streams


@dataclass(frozen=True)
class Pipeline:
    transforms: Sequence[Transform]
    rounding: Rounding
    has_static_scales: bool
    uses_yaqa: bool
    corrects_errors: bool
    """True if each layer is calibrated through the rounded layers before it, and corrected for their error."""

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
    def uses_model_statistics(self) -> bool:
        return Needs.MODEL_STATISTICS in self.needs

    @property
    def runs_blocks(self) -> bool:
        """True if calibration data runs through each block as it is rounded."""
        return bool(self.needs & ~Needs.MODEL_STATISTICS)

    @property
    def compensates(self) -> bool:
        return self.rounding.compensates()

    def memory(self, sizes: Sizes) -> Memory:
        """Estimates the peak memory while one block is calibrated and rounded."""
        peaks = [self._common_memory(sizes), *(stage.memory(sizes) for stage in self.stages)]
        return Memory(max(peak.working for peak in peaks), max(peak.stored for peak in peaks))

    def _common_memory(self, sizes: Sizes) -> Memory:
        weights = sizes.block_weights
        matrix = 4 * sizes.largest_matrix
        width = sizes.compute_dtype.itemsize
        dense = sum(layer.rows * layer.columns for layer in sizes.layers if not layer.expert)
        scaled = dense if self.transforms else 0  # these are in fp32
        probed = sizes.stored_block_bytes + 4 * weights + 4 * scaled
        rounding = max(_COPIES_OF_A_MATRIX * matrix, sizes.running_bytes)
        if not self.corrects_errors:
            hessians = 4 * sum(layer.columns**2 for layer in sizes.layers)
            return Memory(probed + weights + hessians + rounding, sizes.stream_bytes)
        # The block in floats, the block that runs, and the codes.
        held = (weights - scaled) * sizes.stored_dtype.itemsize + 4 * scaled + width * weights + weights
        accumulated = max(4 * sizes.widest_full_hessian**2, matrix) + matrix
        probed_again = 4 * weights if width < 4 else 0
        layer_inputs = sum({layer.columns for layer in sizes.layers})
        recorded = sizes.total_tokens * (layer_inputs + _RECORDED_HIDDEN_STATES * sizes.hidden_size) * width
        return Memory(max(probed, held + max(accumulated + rounding, probed_again)), 2 * sizes.stream_bytes + recorded)
