"""A few of the vectors that reach a layer, standing for all of them."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.calibration import Flow
from qtool.methods.hessians import check_finite
from qtool.model.block import Block
from qtool.model.trace import first_argument
from qtool.numeric.format import SMALLEST_NORMAL

_ROWS = 1024
_LARGEST_SHARE = 4
"""A few tokens are thousands of times the rest. A norm will shrink them, so none counts as over this many medians."""


class Sample:
    """Evenly spread rows of each batch, and the one with its peak."""

    def __init__(self, additions: int) -> None:
        """`additions` is about how often `add` will be called."""
        self._wanted = max(2, _ROWS // additions)
        self._rows: list[Tensor] = []
        self._counts: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        if len(rows):
            stride = len(rows) // self._wanted | 1  # odd, so that it does not keep to the same places in each window
            spread = rows[stride // 2 :: stride]
            self._rows.append(torch.cat([spread, rows[rows.abs().amax(1).argmax()][None]]).float())
            self._counts.append(torch.tensor([float(stride)] * len(spread) + [1.0], device=rows.device))

    def weighted(self, name: str) -> tuple[Tensor, Tensor]:
        """The rows, and how much the squared error of each counts towards a mean. `name` is for an error."""
        rows, counts = torch.cat(self._rows), torch.cat(self._counts)
        sizes = rows.norm(dim=1).clamp(min=SMALLEST_NORMAL)
        check_finite(sizes.max().view(1, 1), name)
        return rows, counts / counts.sum() * (_LARGEST_SHARE * sizes.median() / sizes).clamp(max=1).square()


def sample_inputs(block: Block, flow: Flow, batches: Iterable[int], samples: Mapping[str, Sample]) -> None:
    """Runs the block, and adds each named layer's inputs to its sample."""

    def add(sample: Sample, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample.add(first_argument(args, kwargs))

    modules, running = block.submodules(), flow.prepared(block)
    with ExitStack() as hooks:
        for name, sample in samples.items():
            hooks.enter_context(modules[name].register_forward_pre_hook(partial(add, sample), with_kwargs=True))
        for batch in batches:
            running.run(flow.call(batch))
