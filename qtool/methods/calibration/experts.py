"""Collects the Hessians of MoE experts, each from the tokens that the router sends to it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from qtool.methods.calibration.data import Calibration
from qtool.methods.damping import ClippedHessianStats
from qtool.methods.log import Log
from qtool.methods.statistics.accumulator import HessianAccumulator
from qtool.methods.statistics.source import InputGroup
from qtool.methods.statistics.statistics import Statistics
from qtool.model.block import Block, Call
from qtool.model.experts import NO_EXPERT, Expert
from qtool.model.intercept import run_until
from qtool.model.layers import Layer
from qtool.model.streaming.store import PerBatch
from qtool.numeric.products import add_product
from qtool.numeric.sampling import spread

_PRIOR_TOKENS_FOR_A_COLUMN = 0.5
_BORROWED_TOKENS = 256
_WORTH_OF_A_TOKEN = 0.5  # of a dense layer's token, for the damping: an expert's tokens resemble each other


class RoutedTokens:
    """Stores a MoE module's routed tokens, so that the block runs once and each expert then runs on its own tokens.

    Each token is multiplied by the weight that the router gives the expert. The module's tokens as a whole are every
    expert's prior, so one that saw few or none is still rounded for such inputs as it will get.
    """

    def __init__(self, block: Block, input_groups: Sequence[InputGroup], data: Calibration) -> None:
        layer = input_groups[0][0]
        self._modules = block.submodules()
        self._process_group = data.process_group
        self._first = layer
        self._experts: Any = self._modules[layer.experts_module]
        self._device = block.tensors[layer.weight_key].device
        self._routes, self._total_shares, self._errors = (
            PerBatch(data.scratch, f"{kind}-{layer.experts_module}", self._device)
            for kind in ("routes", "shares", "errors")
        )
        self._starts: dict[int, list[int]] = {}
        """The offset at which each expert's tokens start in the sorted routes, by micro-batch."""
        self._batches = data.process_group.total(len(data.float_stream.batches))
        self.has_errors = False
        self._expert_count = sum(isinstance(module, Expert) for module in self._experts.children())
        self._all_tokens = HessianAccumulator(layer.columns, self._device, data.process_group)
        self._own_sample: list[tuple[Tensor, Tensor]] = []

    def add(self, batch: int, call: Call, weigh: Callable[[Tensor], Tensor | None]) -> None:
        """Routes one micro-batch, given the MoE module's arguments. `weigh` returns each token's weight."""
        hidden, choices, shares = self._experts.routing(*call.args, **call.kwargs)
        by_token = weigh(hidden)
        weights = (shares if by_token is None else shares * by_token).to(hidden.dtype)
        experts, places = choices.flatten().sort(stable=True)
        ends = torch.arange(self._expert_count + 1, device=self._device)
        self._starts[batch] = torch.searchsorted(experts, ends.to(experts.dtype)).tolist()
        self._routes.put(batch, (hidden, places // choices.shape[1], weights.flatten()[places, None]))
        self._total_shares.put(batch, shares.sum(1, keepdim=True))
        is_routed = (choices != NO_EXPERT).any(1)
        hidden = hidden[is_routed]
        usual = weights[is_routed].square().mean(1, keepdim=True).sqrt()
        self._all_tokens.add(hidden * usual)
        step = spread(len(hidden), max(1, _BORROWED_TOKENS // self._batches)).step
        self._own_sample.append((hidden[step // 2 :: step].clone(), usual[step // 2 :: step].clone()))

    def add_errors(self, errors: Iterable[tuple[int, Tensor]]) -> None:
        """Stores the output errors for the down projections to correct. Each of a token's experts takes its share."""
        self.has_errors = True
        for batch, error in errors:
            if batch in self._starts:
                self._errors.put(batch, error.div_(self._total_shares[batch]).nan_to_num_(0, 0, 0))

    def statistics(self, running: Block, groups: Sequence[InputGroup], log: Log) -> list[Statistics]:
        """Returns the statistics of the same group of layers in several experts, or none if no token was routed."""
        layers = [group[0] for group in groups]
        counts = [self._counts[_index(layer)] for layer in layers]
        log.expert_tokens.append(min(counts))
        if not self._shared.tokens:
            return []
        accumulators = [HessianAccumulator(layer.columns, self._device, self._process_group) for layer in layers]
        for group, count, accumulator in zip(groups, counts, accumulators, strict=True):
            log.note([layer.name for layer in group], f"{count} calibration tokens reached this expert")
            if self.has_errors:
                accumulator.track_errors(self._batches, {group[0].name: group[0].rows})
        experts = [running.part(layer.name.rpartition(".")[0]).with_serving(running.serving) for layer in layers]
        for batch, starts in self._starts.items():
            hidden, tokens, weights = self._routes[batch]
            errors = self._errors[batch] if self.has_errors else None
            for layer, expert, accumulator in zip(layers, experts, accumulators, strict=True):
                own = slice(starts[_index(layer)], starts[_index(layer) + 1])
                if own.start < own.stop:
                    own_errors = {} if errors is None else {layer.name: errors[tokens[own]] * weights[own]}
                    accumulator.add(self._inputs(expert, layer, hidden[tokens[own]]) * weights[own], None, own_errors)
        each = zip(layers, experts, accumulators, strict=True)
        return [self._with_prior(expert, layer, own.statistics(layer.name)) for layer, expert, own in each]

    def _with_prior(self, expert: Block, layer: Layer, own: Statistics) -> Statistics:
        """Adds the prior from all the module's tokens to an expert's Hessian."""
        # A down projection's inputs differ from expert to expert, so each runs on a sample of those tokens.
        assert own.clipped and self._shared.clipped
        if layer.ends_an_expert:
            hidden, weights = self._sample
            inputs = (self._inputs(expert, layer, hidden) * weights).float()
            prior_tokens = float(len(hidden))
            add_product(own.hessian, inputs.T, inputs)
            prior = ClippedHessianStats.of(inputs)
            share = 1.0
        else:
            prior_tokens = min(_PRIOR_TOKENS_FOR_A_COLUMN * layer.columns, self._shared.tokens)
            prior = self._shared.clipped
            share = prior_tokens / self._shared.tokens
            own.hessian.add_(self._shared.hessian, alpha=share)
        own.clipped.add(prior, share)
        return replace(own, tokens=_WORTH_OF_A_TOKEN * (own.tokens + prior_tokens))

    def _inputs(self, expert: Block, layer: Layer, hidden: Tensor) -> Tensor:
        return run_until(expert, Call((hidden, self._experts)), self._modules[layer.name]).args[0]

    @cached_property
    def _shared(self) -> Statistics:
        return self._all_tokens.statistics(self._first.name)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        hidden, weights = zip(*chain(*self._process_group.all_gather(self._own_sample)), strict=True)
        return torch.cat(hidden), torch.cat(weights)

    @cached_property
    def _counts(self) -> list[int]:
        every = list(chain(*self._process_group.all_gather(list(self._starts.values()))))
        return [sum(starts[index + 1] - starts[index] for starts in every) for index in range(self._expert_count)]


def _index(layer: Layer) -> int:
    return int(layer.name.split(".")[-2])
