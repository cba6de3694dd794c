"""Collects Hessians, with the products that correct the errors of earlier layers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup
from qtool.methods.damping import ClippedHessianStats
from qtool.methods.statistics.sketch import Sketch
from qtool.methods.statistics.statistics import EarlierErrors, Level, Statistics, Tokens, check_finite
from qtool.methods.token_weights import capping_weights
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.trace import hooked
from qtool.numeric.products import BlockGram, Gram, add_cross, laid_out_for_sums

_RANK = 256
_SINK_RANK = 16
"""The ranks of a sketch that is not stored. A correction needs the massive activations in it almost exactly."""
_HELD_OUT_SHARE = 1 / 32
_MAX_HELD_OUT = 1024
_MIN_ROWS_TO_SPLIT = 32
_MIN_ROWS_TO_SUM = 1024  # fewer rows, as an expert gets, are buffered: their product is mostly memory traffic


class HessianAccumulator:
    """Sums XᵀX over micro-batches, for layers that share an input X. Diagonal blocks clip massive activations."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        level: Level = Level.FULL,
    ) -> None:
        self._process_group = process_group
        self._level = level
        self._gram: Gram | BlockGram | Sketch
        if level == Level.LOW_RANK:
            self._gram = Sketch(width, device, _RANK, _SINK_RANK)
        else:
            self._gram = (Gram if level == Level.FULL else BlockGram)(width, device)
        self._zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self._width = width
        self._clipped = ClippedHessianStats.of(self._zeros(0, width))
        self._input_error_product: Tensor | None = None
        self._error_products: dict[str, Tensor] = {}
        self._held_out: list[Tokens] = []
        self._to_split: list[Tokens] = []
        self._to_sum: list[Tokens] = []

    def track_errors(self, batches: int, outputs: Mapping[str, int], has_input_error: bool = False) -> None:
        """Also sums earlier layers' errors times X, and holds out the last tokens of each micro-batch."""
        self._batches = batches
        self._input_error_product = self._zeros(self._width, self._width) if has_input_error else None
        self._error_products = {name: self._zeros(count, self._width) for name, count in outputs.items()}
        no_rows = self._zeros(0, self._width)
        errors = {name: self._zeros(0, count) for name, count in outputs.items()}
        self._held_out = [Tokens(no_rows, no_rows if has_input_error else None, errors)]

    def add(self, inputs: Tensor, input_error: Tensor | None = None, errors: Mapping[str, Tensor] = {}) -> None:
        self._to_split.append(Tokens(inputs, input_error, errors))
        if _row_count(self._to_split) >= _MIN_ROWS_TO_SPLIT:
            self._split()
        if _row_count(self._to_sum) >= _MIN_ROWS_TO_SUM:
            self._sum_up()

    def flush(self) -> None:
        self._split()
        self._sum_up()

    def statistics(self, layer: str) -> Statistics:
        """Returns the statistics, summed over all processes. If they are not finite, the error names `layer`."""
        self.flush()
        products = [each for each in (self._input_error_product, *self._error_products.values()) if each is not None]
        if isinstance(self._gram, Sketch):
            self._process_group.all_reduce(products)
            found = self._gram.statistics(layer, self._process_group)
        else:
            total = self._gram.total()
            self._process_group.all_reduce([total, *self._clipped, *products])
            diagonal = total.diagonal(0, -2, -1).flatten()
            check_finite(layer, diagonal)
            found = Statistics(
                self._process_group.total(self._gram.rows), diagonal, matrix=total, clipped=self._clipped
            )
        if not self._held_out:
            return found
        held_out = Tokens.joined(list(chain(*self._process_group.all_gather(self._held_out))))
        return replace(found, earlier_errors=EarlierErrors(self._input_error_product, self._error_products, held_out))

    def _split(self) -> None:
        if not self._to_split:
            return
        tokens = Tokens.joined(self._to_split)
        self._to_split = []
        if self._held_out and (count := len(tokens.inputs)) > 1:
            held = math.ceil(min(count * _HELD_OUT_SHARE, _MAX_HELD_OUT / self._batches))
            # So few would miss the massive activations, whose errors may outweigh all others. The largest stands in.
            peak = tokens.inputs.norm(dim=1, dtype=torch.float32).argmax()[None]
            weight = (held / count) ** 0.5
            self._held_out.append(tokens.map(lambda rows: torch.cat([rows[-held:], rows[peak] * weight])))
            tokens = tokens.map(lambda rows: rows[:-held])
        if self._level == Level.FULL:
            self._clipped.add(ClippedHessianStats.of(tokens.inputs))
        self._to_sum.append(tokens)

    def _sum_up(self) -> None:
        if not _row_count(self._to_sum):
            return
        inputs, input_error, errors = Tokens.joined(self._to_sum)
        self._to_sum = []
        if isinstance(self._gram, Sketch):
            self._gram.add_weighted(inputs)
        else:
            inputs = laid_out_for_sums(inputs) if self._level == Level.FULL else inputs * capping_weights(inputs)
            self._gram.add(inputs)
        if self._input_error_product is not None and input_error is not None:
            add_cross(self._input_error_product, input_error, inputs)
        for name, total in self._error_products.items():
            add_cross(total, errors[name], inputs)


def collect(
    block: Block,
    input_groups: Iterable[tuple[Layer, ...]],
    level: Level,
    run: Callable[[], object],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> dict[tuple[Layer, ...], Statistics]:
    """Calls `run`, which runs the block, and returns the statistics of each group of layers that the data reached."""

    def add(name: str, inputs: Tensor) -> None:
        accumulators[name].add(inputs.reshape(-1, groups[name][0].columns))
        if not groups[name][0].expert:  # an expert's rows are its own copy, and may wait
            accumulators[name].flush()

    groups = {group[0].name: group for group in input_groups}
    accumulators: dict[str, HessianAccumulator] = {}
    for name, group in groups.items():
        device = block.tensors[group[0].weight_key].device
        accumulators[name] = HessianAccumulator(group[0].columns, device, process_group, level)
    with hooked(block.submodules(), groups, before=add):
        run()
    found = {group: accumulators[name].statistics(name) for name, group in groups.items()}
    return {group: statistics for group, statistics in found.items() if statistics.tokens}


def _row_count(parts: Sequence[Tokens]) -> int:
    return sum(len(part.inputs) for part in parts)
