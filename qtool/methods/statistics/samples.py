"""A few of the vectors that reach a layer, standing for all of them."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qtool.common.process_group import ProcessGroup
from qtool.methods.statistics.accumulator import check_finite
from qtool.methods.statistics.source import Flow
from qtool.methods.token_weights import weights_by_size
from qtool.model.block import Block
from qtool.model.trace import first_argument, first_output
from qtool.numeric.format import SMALLEST_NORMAL

_ROWS = 1024
_LARGEST_SIZE = 4
"""A few tokens are thousands of times the rest. Where a norm shrinks them, none counts as over this many medians."""


class Sample:
    """Evenly spread rows of each batch, and the one with its peak."""

    def __init__(self, additions: int) -> None:
        """`additions` is about how often `add` will be called."""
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
        """With how much each token's error counts in the block's output.

        The last blocks cancel the huge activations that earlier ones made. Nothing shrinks the errors made in that.
        """
        if self._latest and self._latest[0] == len(weights):
            self._least_weights[-1] = weights[self._latest[1], 0].float().clamp(max=1)
        self._latest = None

    def pool(self, process_group: ProcessGroup) -> None:
        """With what the other processes saw."""
        parts = process_group.all_gather((self._rows, self._counts, self._least_weights))
        self._rows, self._counts, self._least_weights = (list(chain(*each)) for each in zip(*parts, strict=True))

    def weighted(self, name: str) -> tuple[Tensor, Tensor]:
        """The rows, and how much the squared error of each counts towards a mean. `name` is for an error."""
        rows = torch.cat(self._rows)
        counts = torch.cat(self._counts)
        sizes = rows.norm(dim=1).clamp(min=SMALLEST_NORMAL)
        check_finite(name, sizes)
        weights = (_LARGEST_SIZE * sizes.median() / sizes).clamp(max=1).maximum(torch.cat(self._least_weights))
        return rows, counts / counts.sum() * weights.square()


def sample_inputs(block: Block, flow: Flow, batches: Iterable[int], samples: Mapping[str, Sample]) -> None:
    """Runs the block, and adds each named layer's inputs to its sample."""

    def add(sample: Sample, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample.add(first_argument(args, kwargs))

    modules = block.submodules()
    running = flow.prepared(block)
    with ExitStack() as hooks:
        for name, sample in samples.items():
            hooks.enter_context(modules[name].register_forward_pre_hook(partial(add, sample), with_kwargs=True))
        for batch in batches:
            output = first_output(running.run(flow.call(batch)))
            if isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1:
                weights = weights_by_size(output)
                for sample in samples.values():
                    sample.end_batch(weights)
