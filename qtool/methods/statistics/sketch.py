"""Collects each layer's Hessian as a diagonal plus a low-rank part, in one pass and in time linear in its width."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from qtool.methods.low_rank import MAX_RANK, LowRankGram
from qtool.methods.statistics.accumulator import check_finite
from qtool.methods.statistics.source import InputGroup
from qtool.methods.statistics.statistics import Statistics
from qtool.methods.token_weights import capping_weights_of_norms, weights_by_size
from qtool.model.block import Block
from qtool.model.trace import first_output, hooked

import os
SINK_RANK = 4
_SINK_WEIGHT = float(os.environ.get("SW", 4))
"""The factor on an attention sink's inputs. Every later token reads its keys and values."""
_OUTLIERS_IN_A_WINDOW = 3
_MIN_EXPERT_ROWS = 512  # fewer are buffered, since each step of the sketch has a fixed cost
_OUTPUTS_PER_RANK = 12
_EXPERT_OUTPUTS_PER_RANK = 24
"""These bound the rank by the layers' number of outputs, so that statistics stay under 3% of the weights' size."""


class Sketch:
    """Accumulates the statistics of the layers that share an input. Massive activations are clipped, and kept apart."""

    def __init__(self, group: InputGroup, device: torch.device, max_rank: int) -> None:
        self._layer = group[0]
        width = group[0].columns
        outputs_per_rank = _EXPERT_OUTPUTS_PER_RANK if group[0].expert else _OUTPUTS_PER_RANK
        self._gram = LowRankGram(width, min(max_rank, sum(layer.rows for layer in group) // outputs_per_rank), device)
        self._sinks = LowRankGram(width, 0 if group[0].expert else min(max_rank, SINK_RANK), device)
        self._squares = torch.zeros(2, width, device=device)
        self._tokens = 0
        self._waiting: list[Tensor] = []
        self._outliers: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, self._layer.columns)
        if self._layer.expert:  # its rows are its own copy, and may wait
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= _MIN_EXPERT_ROWS:
                self._flush()
        elif len(rows):
            clipping = self._sum_up(rows)
            # The candidates are each window's first token, and the tokens that were clipped the most.
            priority = clipping[:, 0].clone()
            windows = len(inputs) if inputs.dim() == 3 else 1
            priority[:: len(rows) // windows] = -1
            places = priority.topk(min(len(rows), _OUTLIERS_IN_A_WINDOW * windows), largest=False).indices
            self._outliers = rows[places], places, clipping

    def end_batch(self, output: Any) -> None:
        """Adds the micro-batch's attention sinks, weighted by their effect on the block's output."""
        outliers = self._outliers
        self._outliers = None
        if not (outliers and isinstance(output, Tensor) and output.is_floating_point() and output.dim() == 3):
            return
        rows, places, clipping = outliers
        if output.shape[:2].numel() != len(clipping):
            return
        # The last blocks cancel the massive activations that earlier ones made, and nothing shrinks errors in that.
        weights = weights_by_size(output).float().clamp(max=1).maximum(clipping)
        if not _SINK_WEIGHT: return
        weights[:: output.shape[1]] *= _SINK_WEIGHT
        self._sinks.add(rows.float(), (weights.square() - clipping.square())[places])

    def statistics(self) -> Statistics:
        self._flush()
        check_finite(self._layer.name, self._squares)
        return Statistics(self._tokens, self._squares[0], self._gram.factor, self._sinks.factor, self._squares[1])

    def _flush(self) -> None:
        if self._waiting:
            self._sum_up(torch.cat(self._waiting))
            self._waiting = []

    def _sum_up(self, rows: Tensor) -> Tensor:
        """Adds rows to the sums, and returns the weights [tokens, 1] that clipped them."""
        squares = rows.square()
        clipping = capping_weights_of_norms(squares.sum(1, keepdim=True).float().sqrt())
        self._squares += torch.cat([clipping.square(), torch.ones_like(clipping)], 1).to(rows.dtype).T @ squares
        self._gram.add(rows, clipping.square())
        self._tokens += len(rows)
        return clipping


def sketch_inputs(
    block: Block, input_groups: Iterable[InputGroup], run: Callable[[], object], max_rank: int = MAX_RANK
) -> dict[InputGroup, Statistics]:
    """Calls `run`, which runs the block, and returns the statistics of each group of layers that the data reached."""

    def end_batch(name: str, output: Any) -> None:
        for sketch in sketches.values():
            sketch.end_batch(first_output(output))

    groups = {group[0].name: group for group in input_groups}
    device = next(iter(block.tensors.values())).device
    sketches = {name: Sketch(group, device, max_rank) for name, group in groups.items()}
    modules = block.submodules()
    with (
        hooked(modules, groups, before=lambda name, inputs: sketches[name].add(inputs)),
        hooked(modules, [block.name], after=end_batch),
    ):
        run()
    found = {group: sketches[name].statistics() for name, group in groups.items()}
    return {group: statistics for group, statistics in found.items() if statistics.tokens}
