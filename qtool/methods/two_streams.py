"""Compares two streams inside a block: the float model's, and the one through everything rounded so far."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.calibration import Calibration, Flow
from qtool.methods.sums import Moments, SplitSums
from qtool.model.block import Block, Call, flat_output, float_leaves
from qtool.model.intercept import NotReached, replaced_forwards, returning, run_until
from qtool.model.layers import Layer
from qtool.model.store import ActivationStore
from qtool.model.trace import Wiring, first_argument, first_output


class FloatRecord:
    """The float stream runs through the block once, and leaves what the quantized streams are compared with."""

    def __init__(self, block: Block, wiring: Wiring, calibration: Calibration, *, keep_outputs: bool) -> None:
        self.device = next(iter(block.tensors.values())).device
        self.wiring, self.modules, self.store = wiring, block.submodules(), calibration.scratch
        self._keeps_outputs = keep_outputs
        self._record(calibration.float_stream, block)

    def _record(self, flow: Flow, block: Block) -> None:
        running = flow.prepared(block)

        def run(batch: int, call: Call) -> Any:
            def keep_input(key: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                if key not in self.store:
                    self.store.put(key, first_argument(args, kwargs), copy=True)

            with ExitStack() as hooks:
                for first, *_ in self.wiring.readers:
                    hook = partial(keep_input, f"input-{first.name}-{batch}")
                    hooks.enter_context(self.modules[first.name].register_forward_pre_hook(hook, with_kwargs=True))
                for name in self.wiring.writers:
                    hooks.enter_context(
                        self.modules[name].register_forward_hook(_keeper(self.store, f"float-{name}-{batch}"))
                    )
                output = running.run(call)
            if self._keeps_outputs:
                self.store.put(f"output-{batch}", float_leaves(output))
            if self.wiring.writers:
                self.store.put(f"hidden-{batch}", first_argument(call.args, call.kwargs))
                self.store.put(f"shares-{batch}", token_shares(first_output(output)))
            return output

        flow.advance_with(run)


class TwoStreams:
    """A quantized stream beside the record of the float one. It is run up to each set of layers in turn."""

    def __init__(self, record: FloatRecord, calibration: Calibration, *, is_its_last_reader: bool) -> None:
        assert calibration.quantized_stream
        self.quantized, self.device, self._probe = calibration.quantized_stream, record.device, calibration.probe
        self._wiring, self._modules, self._store = record.wiring, record.modules, record.store
        self._frees_the_record = is_its_last_reader
        self._finished: list[str] = []

    def moments(
        self, block: Block, weights: Mapping[str, Tensor], readers: tuple[Layer, ...]
    ) -> tuple[Moments, Moments] | None:
        """The sums to fit on and those held out, for layers that read one input. None if no data reaches them."""
        first, running = readers[0], self.quantized.prepared(block)
        finished = self._wiring.finished_before[first.name]
        if finished != self._finished:
            self._finished = finished if self._can_bypass(block, finished) else []
        sums = SplitSums(first.columns, self.device, len(self.quantized.batches), weights)
        for batch in self.quantized.batches:
            call = self.quantized.call(batch)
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
            sums.add(batch, inputs, gap, residuals)
        return sums.moments(first.name) if sums.tokens else None

    def float_outputs(self, batch: int) -> list[Tensor]:
        """What the float block returned. It needs `keep_outputs`."""
        return self._store.get(f"output-{batch}", self.device)

    def forget_parts(self) -> None:
        """For when layers that were finished have changed again."""
        self._finished = []

    def advance(self, block: Block) -> None:
        """Carry the quantized stream through the finished block."""
        running = self.quantized.prepared(block)

        def run(batch: int, call: Call) -> Any:
            with self._reusing(self._store, batch):
                return running.run(call)

        self.quantized.advance_with(run)
        for key in self._store.keys:
            if self._frees_the_record or key.startswith("quantized-"):
                self._store.drop(key)

    @contextmanager
    def _reusing(self, store: ActivationStore, batch: int) -> Iterator[None]:
        """Finished parts of the block run one last time. After that, their stored output stands in for them."""
        keys = {name: f"quantized-{name}-{batch}" for name in (*self._finished, *self._wiring.writers)}
        known = [name for name in self._finished if keys[name] in store]
        with ExitStack() as stack:
            stored = {self._modules[name]: returning(store.get(keys[name], self.device)) for name in known}
            stack.enter_context(replaced_forwards(stored))
            for name in keys.keys() - known:
                stack.enter_context(self._modules[name].register_forward_hook(_keeper(store, keys[name])))
            yield

    def _can_bypass(self, block: Block, finished: list[str]) -> bool:
        """By a trial, since a part may do more than return its output."""
        block, probe = block.to(torch.float32), self._probe.to(torch.float32)
        store, results = ActivationStore(), []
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
            float_inputs = self._store.get(key, self.device).reshape(-1, inputs.shape[1])
            if self._frees_the_record:
                self._store.drop(key)
            if float_inputs.shape == inputs.shape:
                return float_inputs.sub_(inputs)
        return torch.zeros_like(inputs)

    def _residual_gap(self, writer: str, batch: int, call: Call) -> Tensor:
        """The error in the residual stream where `writer` adds to it, in the units of its output."""
        hidden = first_argument(call.args, call.kwargs)
        gap = self._store.get(f"hidden-{batch}", self.device).sub_(hidden).reshape(-1, hidden.shape[-1])
        for name, factor in self._wiring.writers.items():
            if name == writer:
                break
            float_output = self._store.get(f"float-{name}-{batch}", self.device)
            quantized_output = self._store.get(f"quantized-{name}-{batch}", self.device)
            gap.add_(float_output.sub_(quantized_output).view_as(gap), alpha=factor)
        return gap.div_(self._wiring.writers[writer])


def token_shares(hidden: Tensor) -> Tensor:
    """Whatever reads the residual stream normalises it, so an error there counts against the token's own size."""
    sizes = hidden.reshape(-1, hidden.shape[-1]).norm(dim=-1, keepdim=True, dtype=torch.float32).clamp(min=1e-30)
    return (sizes.median() / sizes).clamp(max=4).to(hidden.dtype)


def _keeper(store: ActivationStore, key: str) -> Callable[..., None]:
    return lambda module, args, output: store.put(key, output, copy=True)
