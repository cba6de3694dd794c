"""Compares two streams inside a block: the float model's, and the one through everything rounded so far."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.calibration import Calibration, Flow
from qtool.methods.reuse import Reuse, output_keeper
from qtool.methods.sums import Moments, SplitSums
from qtool.model.block import Block, Call, float_leaves
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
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
                for first, *_ in (each for each in self.wiring.readers if not _is_a_lone_writer(each, self.wiring)):
                    hook = partial(keep_input, f"input-{first.name}-{batch}")
                    hooks.enter_context(self.modules[first.name].register_forward_pre_hook(hook, with_kwargs=True))
                for name in self.wiring.writers:
                    hooks.enter_context(
                        self.modules[name].register_forward_hook(output_keeper(self.store, f"float-{name}-{batch}"))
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
        self.quantized, self.device = calibration.quantized_stream, record.device
        self.guide, self.team = calibration.guide, calibration.team
        self._wiring, self._modules, self._store = record.wiring, record.modules, record.store
        self._frees_the_record = is_its_last_reader
        self._reuse = Reuse(record.wiring, record.modules, calibration.probe, record.device)

    def moments(
        self, block: Block, weights: Mapping[str, Tensor], readers: tuple[Layer, ...]
    ) -> tuple[Moments, Moments] | None:
        """The sums to fit on and those held out, for layers that read one input. None if no data reaches them."""
        first, running = readers[0], self.quantized.prepared(block)
        self._reuse.finish(block, self._wiring.finished_before[first.name])
        first_share = self.guide.first_token_share(weights) if self.guide else None
        guided = self.guide.token_shares(weights, self.device, self.team) if self.guide else ()
        by_output = _is_a_lone_writer(readers, self._wiring)
        sums = SplitSums(first.columns, self.device, len(self.quantized.batches), weights, self.team)
        for batch in self.quantized.batches:
            call = self.quantized.call(batch)
            try:
                with self._reuse.running(self._store, batch, [first.name]):
                    reached = run_until(running, call, self._modules[first.name])
            except NotReached:
                continue
            inputs = first_argument(reached.args, reached.kwargs).reshape(-1, first.columns)
            gap = None if by_output else self._input_gap(first.name, batch, inputs)
            writers = (name for name in weights if name in self._wiring.writers)
            residuals = {name: self._residual_gap(name, batch, call) for name in writers}
            if by_output:
                residuals[first.name] += self._output_gap(running.part(first.name), batch, reached)
            shares = self._store.get(f"shares-{batch}", self.device) if residuals else None
            if guided and len(guided[batch]) == len(inputs):
                shares = guided[batch].to(inputs.dtype, copy=True)
            shares = with_first_tokens(shares, first_share, call, inputs)
            if shares is not None:
                inputs, gap = inputs * shares, None if gap is None else gap.mul_(shares)
                residuals = {name: residual.mul_(shares) for name, residual in residuals.items()}
            sums.add(batch, inputs, gap, residuals)
        return sums.moments(first.name) if sums.count_tokens() else None

    def float_outputs(self, batch: int) -> list[Tensor]:
        """What the float block returned. It needs `keep_outputs`."""
        return self._store.get(f"output-{batch}", self.device)

    def forget_parts(self) -> None:
        """For when layers that were finished have changed again."""
        self._reuse.forget()

    def advance(self, block: Block) -> None:
        """Carry the quantized stream through the finished block."""
        running = self.quantized.prepared(block)
        self._reuse.finish(block, self._wiring.parts)

        def run(batch: int, call: Call) -> Any:
            with self._reuse.running(self._store, batch, is_last=True):
                return running.run(call)

        self.quantized.advance_with(run)
        for key in self._store.keys:
            if self._frees_the_record or key.startswith("quantized-"):
                self._store.drop(key)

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

    def _output_gap(self, layer: Block, batch: int, call: Call) -> Tensor:
        """The float stream's output of the layer, less what its float weights give on this one."""
        float_output = self._store.get(f"float-{layer.name}-{batch}", self.device)
        return float_output.sub_(layer.run_once(call)).reshape(-1, float_output.shape[-1])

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


def with_first_tokens(shares: Tensor | None, first_share: float | None, call: Call, rows: Tensor) -> Tensor | None:
    """`shares`, or else ones, with `first_share` for each window's first token if `rows` has one for each token."""
    hidden = first_argument(call.args, call.kwargs)
    if first_share is None or hidden.dim() != 3 or hidden.shape[:2].numel() != len(rows):
        return shares
    shares = rows.new_ones(len(rows), 1) if shares is None else shares
    shares[:: hidden.shape[1]] = first_share
    return shares


def _is_a_lone_writer(readers: tuple[Layer, ...], wiring: Wiring) -> bool:
    """Its output is recorded anyway, and is narrower than its input as a rule."""
    return len(readers) == 1 and readers[0].name in wiring.writers
