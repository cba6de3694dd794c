"""The arithmetic that work on one block takes, from which a plan foresees its time on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from qtool.model.layers import fused_sets
from qtool.model.sizes import Sizes

_PER_ACTIVATION = 60
"""Norms, activations and copies, for each number that enters or leaves a layer."""
_PER_SCORE = 6
"""Attention, for each pair of tokens and each number of the hidden state."""


@dataclass(frozen=True)
class Effort:
    """In FLOP. Work that is no matrix product counts as the fp32 product that takes as long."""

    in_compute_dtype: float = 0
    in_fp32: float = 0

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(self.in_compute_dtype + other.in_compute_dtype, self.in_fp32 + other.in_fp32)

    def __rmul__(self, count: float) -> "Effort":
        return Effort(count * self.in_compute_dtype, count * self.in_fp32)

    def all_in_fp32(self) -> "Effort":
        return Effort(in_fp32=self.in_compute_dtype + self.in_fp32)


@dataclass(frozen=True)
class Workload:
    sizes: Sizes
    fused: Sequence[tuple[str, ...]]
    """Siblings that read one input."""
    least_bits: int
    compensates: bool = False
    has_hessians: bool = False

    @property
    def input_widths(self) -> list[int]:
        columns = {layer.name: layer.columns for layer in self.sizes.layers}
        return [columns[names[0]] for names in fused_sets(columns, self.fused)]

    def forward(self, tokens: int) -> Effort:
        sizes = self.sizes
        attention = _PER_SCORE * sizes.window_tokens * sizes.hidden_size
        activations = sum(layer.rows + layer.columns for layer in sizes.layers)
        return tokens * Effort(2 * sizes.block_weights + attention, _PER_ACTIVATION * activations)

    def hessians(self, tokens: int) -> Effort:
        return tokens * Effort(sum(width**2 for width in self.input_widths), _PER_ACTIVATION * sum(self.input_widths))

    def for_each_weight(self, cost: float) -> Effort:
        return Effort(in_fp32=cost * self.sizes.block_weights)

    @property
    def factorizing(self) -> Effort:
        """Each Hessian once. LAPACK reaches a part of a product's rate, and the matrix is reordered first."""
        return Effort(in_fp32=sum(width**3 + 600 * width**2 for width in self.input_widths))

    def times_hessians(self, most_rows: int | None = None) -> Effort:
        """Each layer, or some of its rows, multiplied by a matrix the size of its Hessian."""
        layers = self.sizes.layers
        return Effort(in_fp32=sum(2 * min(each.rows, most_rows or each.rows) * each.columns**2 for each in layers))

    def for_sampled_weights(self, most_rows: int, cost: float) -> Effort:
        return Effort(in_fp32=cost * sum(min(layer.rows, most_rows) * layer.columns for layer in self.sizes.layers))
