"""Samples the input vectors of a layer."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor

from qtool.common.process_group import ProcessGroup
from qtool.methods.statistics.source import Flow
from qtool.methods.statistics.statistics import check_finite
from qtool.methods.token_weights import weights_by_size
from qtool.model.block import Block
from qtool.model.trace import first_output, hooked
from qtool.numeric.format import SMALLEST_NORMAL

_ROWS = 1024
_LARGEST_SIZE = 4
"""A token counts as at most this many median norms, since a norm layer shrinks massive activations."""


class Sample:
    """A sample of a layer's input rows: evenly spread ones from each batch, and the one with the batch's peak."""

    def __init__(self, additions: int) -> None:
        """Starts an empty sample, to which `add` will be called about `additions` times."""
        self._wanted = max(2, _ROWS // additions)
        self._rows: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._least_weights: list[Tensor] = []
        self._latest: tuple[int, Tensor] | None = None

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        if len(rows):
            stride = len(rows) // self._wanted | 1  # odd, so that it does not keep to the same places in each window
            spread = torch.arange(stride // 2, len(rows), stride, device=rows.device)
            places = torch.cat([spread, rows.abs().amax(1).argmax()[None]])
            self._rows.append(rows[places].float())
            self._counts.append(torch.tensor([float(stride)] * len(spread) + [1.0], device=rows.device))
            self._least_weights.append(torch.zeros_like(self._counts[-1]))
            self._latest = len(rows), places

    def end_batch(self, weights: Tensor) -> None:
        """Sets a floor under the last batch's row weights, from how much each token counts in the block's output."""
        # The last blocks cancel the massive activations that earlier ones made, and nothing shrinks errors in that.
        if self._latest and self._latest[0] == len(weights):
            self._least_weights[-1] = weights[self._latest[1], 0].float().clamp(max=1)
        self._latest = None

    def pool(self, process_group: ProcessGroup) -> None:
        """Merges the samples of all processes."""
        parts = process_group.all_gather((self._rows, self._counts, self._least_weights))
        self._rows, self._counts, self._least_weights = (list(chain(*each)) for each in zip(*parts, strict=True))

    def weighted(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the rows, and the weight of each one's squared error in a mean. `name` is for an error message."""
        rows = torch.cat(self._rows)
        counts = torch.cat(self._counts)
        sizes = rows.norm(dim=1).clamp(min=SMALLEST_NORMAL)
        check_finite(name, sizes)
        weights = (_LARGEST_SIZE * sizes.median() / sizes).clamp(max=1).maximum(torch.cat(self._least_weights))
        return rows, counts / counts.sum() * weights.square()


def sample_inputs(block: Block, flow: Flow, batches: Iterable[int], samples: Mapping[str, Sample]) -> None:
    """Runs the block, and adds each named layer's inputs to its sample."""
    running = flow.prepared(block)
    with hooked(block.submodules(), samples, before=lambda name, inputs: samples[name].add(inputs)):
        for batch in batches:
            output = first_output(running.run(flow.call(batch)))
            if isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1:
                weights = weights_by_size(output)
                for sample in samples.values():
                    sample.end_batch(weights)
