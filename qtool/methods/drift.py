"""Compares two streams inside a block: the float model's, and the one through everything rounded so far."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.guard import Moments
from qtool.methods.hessians import check_finite
from qtool.methods.holdout import first_held_row
from qtool.methods.work import Calibration, Flow
from qtool.model.block import Block, Call, flat_output, float_leaves
from qtool.model.intercept import NotReached, replaced_forwards, returning, run_until
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore
from qtool.model.trace import Wiring, first_argument, first_output
from qtool.numeric.products import Gram, cross, linear


class TwoStreams:
    """The float stream runs once and is recorded. The other is run up to each set of layers in turn."""

    def __init__(
        self, block: Block, wiring: Wiring, calibration: Calibration, rounded: Flow, *, keep_outputs: bool
    ) -> None:
        self._wiring, self._rounded, self._probe = wiring, rounded, calibration.probe
        self._modules, self._store = block.submodules(), calibration.scratch
        self.device = next(iter(block.tensors.values())).device
        self._keeps_outputs = keep_outputs
        self._finished: list[str] = []
        self._record_float_stream(calibration.exact, block)

    def moments(
        self, block: Block, weights: Mapping[str, Tensor], readers: tuple[Layer, ...]
    ) -> tuple[Moments, Moments] | None:
        """The sums to fit on and those held aside, for layers that read one input. None if no data reaches them."""
        first, running = readers[0], self._rounded.prepared(block)
        if self._finished != (finished := self._wiring.finished_before[first.name]):
            self._finished = finished if self._can_bypass(block, finished) else []
        fitted, held = (_Sums(weights, first.columns, self.device) for _ in range(2))
        for batch in self._rounded.batches:
            call = self._rounded.call(batch)
            try:
                with self._reusing(self._store, batch):
                    reached = run_until(running, call, self._modules[first.name])
            except NotReached:
                continue
            inputs = first_argument(reached.args, reached.kwargs).reshape(-1, first.columns)
            gap = self._input_gap(first.name, batch, inputs)
            writers = (name for name in weights if name in self._wiring.writers)
            residuals = {name: self._residual_gap(name, batch, call) for name in writers}
            if residuals:
                shares = self._store.get(f"shares-{batch}", self.device)
                inputs, gap = inputs * shares, gap.mul_(shares)
                residuals = {name: residual.mul_(shares) for name, residual in residuals.items()}
            split = first_held_row(batch, len(self._rounded.batches), len(inputs))
            for sums, rows in ((fitted, slice(None, split)), (held, slice(split, None))):
                sums.add(inputs[rows], gap[rows], {name: residual[rows] for name, residual in residuals.items()})
        if not fitted.gram.rows + held.gram.rows:
            return None
        result = fitted.moments(), held.moments()
        for part in result:
            check_finite(part.hessian, first.name)
        return result

    def exact_outputs(self, batch: int) -> list[Tensor]:
        """What the float block returned. It needs `keep_outputs`."""
        return self._store.get(f"output-{batch}", self.device)

    def forget_parts(self) -> None:
        """For when layers that were finished have changed again."""
        self._finished = []

    def advance(self, block: Block) -> None:
        """Carry the rounded stream through the finished block."""
        running = self._rounded.prepared(block)

        def run(batch: int, call: Call) -> Any:
            with self._reusing(self._store, batch):
                return running.run(call)

        self._rounded.advance_with(run)
        self._store.clear()

    def _record_float_stream(self, exact: Flow, block: Block) -> None:
        running = exact.prepared(block)

        def run(batch: int, call: Call) -> Any:
            def keep_input(key: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                if key not in self._store:
                    self._store.put(key, first_argument(args, kwargs), copy=True)

            with ExitStack() as hooks:
                for first, *_ in self._wiring.readers:
                    hook = partial(keep_input, f"input-{first.name}-{batch}")
                    hooks.enter_context(self._modules[first.name].register_forward_pre_hook(hook, with_kwargs=True))
                for name in self._wiring.writers:
                    hooks.enter_context(
                        self._modules[name].register_forward_hook(_keeper(self._store, f"exact-{name}-{batch}"))
                    )
                output = running.run(call)
            if self._keeps_outputs:
                self._store.put(f"output-{batch}", float_leaves(output))
            if self._wiring.writers:
                self._store.put(f"hidden-{batch}", first_argument(call.args, call.kwargs))
                self._store.put(f"shares-{batch}", token_shares(first_output(output)))
            return output

        exact.advance_with(run)

    @contextmanager
    def _reusing(self, store: ActivationStore, batch: int) -> Iterator[None]:
        """Finished parts of the block run one last time. After that, their stored output stands in for them."""
        keys = {name: f"rounded-{name}-{batch}" for name in (*self._finished, *self._wiring.writers)}
        known = [name for name in self._finished if keys[name] in store]
        with ExitStack() as stack:
            stored = {self._modules[name]: returning(store.get(keys[name], self.device)) for name in known}
            stack.enter_context(replaced_forwards(stored))
            for name in keys.keys() - known:
                stack.enter_context(self._modules[name].register_forward_hook(_keeper(store, keys[name])))
            yield

    def _can_bypass(self, block: Block, finished: list[str]) -> bool:
        """By experiment, since a part may do more than return its output."""
        store, block, probe, results = ActivationStore(), block.to(torch.float32), self._probe.to(torch.float32), []
        self._finished = finished
        for _ in range(2):
            try:
                with self._reusing(store, 0):
                    results.append(flat_output(block.run(probe)))
            except (KeyError, IndexError, AttributeError, TypeError):  # state that a bypassed part did not leave
                return False
        return torch.equal(*results)

    def _input_gap(self, name: str, batch: int, inputs: Tensor) -> Tensor:
        """X_float - X. Zero where a router has sent the two streams different numbers of tokens."""
        key = f"input-{name}-{batch}"
        if key in self._store:
            exact = self._store.get(key, self.device).reshape(-1, inputs.shape[1])
            self._store.drop(key)
            if exact.shape == inputs.shape:
                return exact.sub_(inputs)
        return torch.zeros_like(inputs)

    def _residual_gap(self, writer: str, batch: int, call: Call) -> Tensor:
        """The error in the residual stream where `writer` adds to it, in the units of its output."""
        hidden = first_argument(call.args, call.kwargs)
        gap = self._store.get(f"hidden-{batch}", self.device).sub_(hidden).reshape(-1, hidden.shape[-1])
        for name, factor in self._wiring.writers.items():
            if name == writer:
                break
            exact, rounded = (self._store.get(f"{side}-{name}-{batch}", self.device) for side in ("exact", "rounded"))
            gap.add_(exact.sub_(rounded).view_as(gap), alpha=factor)
        return gap.div_(self._wiring.writers[writer])


def token_shares(hidden: Tensor) -> Tensor:
    """Whatever reads the residual stream normalises it, so an error there counts against the token's own size."""
    sizes = hidden.reshape(-1, hidden.shape[-1]).norm(dim=-1, keepdim=True, dtype=torch.float32).clamp(min=1e-30)
    return (sizes.median() / sizes).clamp(max=4).to(hidden.dtype)


def _keeper(store: ActivationStore, key: str) -> Callable[..., None]:
    return lambda module, args, output: store.put(key, output, copy=True)


class _Sums:
    """The drift of a layer is (W gapᵀ + residualᵀ) X, and the cheaper way to bracket that depends on its shape."""

    def __init__(self, weights: Mapping[str, Tensor], width: int, device: torch.device) -> None:
        self.gram, self._weights = Gram(width, device), weights
        narrows = sum(map(len, weights.values())) <= width
        self._gaps = None if narrows else torch.zeros(width, width, dtype=torch.float32, device=device)
        self._drifts = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def add(self, inputs: Tensor, gap: Tensor, residuals: Mapping[str, Tensor]) -> None:
        if not len(inputs):
            return
        self.gram.add(inputs)
        errors = dict(residuals)
        if self._gaps is None:
            errors = {n: linear(gap, weight.to(gap.dtype)) + errors.get(n, 0) for n, weight in self._weights.items()}
        else:
            self._gaps += cross(inputs, gap)
        for name, error in errors.items():
            self._drifts[name] += cross(error, inputs)

    def moments(self) -> Moments:
        drifts = self._drifts
        if self._gaps is not None:
            drifts = {name: linear(weight, self._gaps) + drifts[name] for name, weight in self._weights.items()}
        return Moments(self.gram.total(), drifts)
