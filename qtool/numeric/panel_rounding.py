"""GPTQ's inner loop: rounds one panel of columns, last first, and picks each group's scale as its turn comes."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.numeric.constants import constants, on_device
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.kernels import fusing
from qtool.numeric.lattice import RUN
from qtool.numeric.scale_search import LANES, ScaleSearch


class Panel(NamedTuple):
    """Consecutive columns in act-order, with their part of the Hessian's L D Lᵀ, for a stack of matrices."""

    columns: Tensor
    """The columns' indices in the weights, as [matrices, width]."""
    upper: Tensor
    """The panel's diagonal block of Lᵀ, as [matrices, width, width]. Only the part above the diagonal is read."""
    costs: Tensor
    """The pivots D relative to the largest, as [matrices, width]."""


class PanelRounder:
    """Rounds some rows of a panel to one format, with the kernel for that format and the device."""

    def __init__(self, format: Format, search: ScaleSearch, panel: Panel, group_width: int) -> None:
        device = panel.costs.device
        moves = constants(search.moves, device).view(-1, 2)
        self._shared: tuple[object, ...] = (*panel, group_width)
        if format.run_width == 1:
            self._kernel = "round_levels"
            self._module = "gptq_on_cpu"
            self._shared += on_device(format.sorted_levels, device), moves, search.limits
            return
        self._kernel = "round_runs"
        self._module = "iquants_on_cpu"
        entries, signs = format.codebook(device)
        size = entries.shape[1]
        # An error also moves the columns of its own run, which are rounded with it and cannot answer.
        runs = panel.upper.unflatten(1, (-1, RUN)).unflatten(3, (-1, RUN)).diagonal(0, 1, 3).permute(0, 3, 1, 2)
        within = (runs.triu(1).square() * panel.costs.unflatten(1, (-1, RUN, 1))).sum(2)
        importance = panel.costs + within.flatten(1)
        lengths = importance.unflatten(1, (-1, size)) @ entries.square().T
        self._shared += importance, lengths, entries, (0,) * size, int(signs), moves, search.limits

    def round(self, weights: Tensor, feedback: Tensor, grids: Tensor, rows: range) -> None:
        """Overwrites the panel's `weights` with their rounded values, and `feedback` with their errors W - Q.

        `weights` is [matrices, rows, all columns], in the model's column order. `feedback` is the compensation for
        earlier panels, as [matrices, width, `padded(rows)`]. `grids` is [4, matrices, all rows, groups]: each group's
        scale and offset, which a search overwrites, and the steps that those are stored in. All are contiguous.
        """
        on_the_cpu = partial(fusing.on_the_cpu, self._kernel, self._module)
        fusing.on_a_gpu(self._kernel, on_the_cpu, weights, feedback, grids, rows, *self._shared, outputs=3)


def padded(rows: int) -> int:
    """Rounds a number of rows up to whole SIMD vectors."""
    return -(-rows // LANES) * LANES


def relative_costs(pivots: Tensor) -> Tensor:
    return pivots / pivots.amax(-1, keepdim=True).clamp(min=SMALLEST_NORMAL)


def round_groups(groups: Tensor, grids: Tensor, format: Format, search: ScaleSearch) -> Tensor:
    """Returns groups [count, width] rounded with no feedback or importance. `grids` is [4, count], and is updated."""
    count, width = groups.shape
    columns = torch.arange(width, device=groups.device)[None]
    panel = Panel(columns, groups.new_zeros(1, width, width), groups.new_ones(1, width))
    rounded = groups[None].clone(memory_format=torch.contiguous_format)
    feedback = groups.new_zeros(1, width, padded(count))
    PanelRounder(format, search, panel, width).round(rounded, feedback, grids.view(4, 1, count, 1), range(count))
    return rounded[0]
