"""Compares two streams inside a block: the float model's, and the one through everything rounded so far."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.statistics.calibration import Calibration, Flow
from qtool.methods.statistics.reuse import QUANTIZED, Reuse, output_keeper, quantized_outputs
from qtool.methods.statistics.sums import SplitSums, Sums
from qtool.methods.statistics.token_weights import weights_by_size, with_first_tokens
from qtool.model.block import Block, Call
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.streaming.store import PerBatch
from qtool.model.trace import Wiring, first_argument, first_output


class FloatRecord:
    """The float stream runs through the block once, and leaves what the quantized streams are compared with."""

    def __init__(self, block: Block, wiring: Wiring, calibration: Calibration) -> None:
        self.device = next(iter(block.tensors.values())).device
        self.wiring, self.modules, self.calibration = wiring, block.submodules(), calibration
        kept = partial(PerBatch, calibration.scratch, device=self.device)
        first_readers = [readers[0].name for readers in wiring.readers if not _is_a_lone_writer(readers, wiring)]
        self.layer_inputs = {name: kept(f"input-{name}") for name in first_readers}
        self.writer_outputs = {name: kept(f"output-{name}") for name in wiring.writers}
        self.block_inputs, self.token_weights = kept("block-input"), kept("token-weights")
        flow = calibration.float_stream
        flow.keep_outputs(partial(self._run, flow.prepared(block)))

    def _run(self, block: Block, batch: int, call: Call) -> Any:
        def keep_input(inputs: PerBatch, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if batch not in inputs:
                inputs.put(batch, first_argument(args, kwargs), copy=True)

        with ExitStack() as hooks:
            for name, inputs in self.layer_inputs.items():
                hook = partial(keep_input, inputs)
                hooks.enter_context(self.modules[name].register_forward_pre_hook(hook, with_kwargs=True))
            for name, outputs in self.writer_outputs.items():
                hooks.enter_context(self.modules[name].register_forward_hook(output_keeper(outputs, batch)))
            output = block.run(call)
        if self.wiring.writers:
            self.block_inputs.put(batch, first_argument(call.args, call.kwargs))
            self.token_weights.put(batch, weights_by_size(first_output(output)))
        return output


class TwoStreams:
    """A quantized stream beside the record of the float one. It is run up to each set of layers in turn."""

    def __init__(self, record: FloatRecord, quantized: Flow, frees_the_record: bool) -> None:
        self.record, self.quantized, self.device = record, quantized, record.device
        self.guide, self.team = record.calibration.guide, record.calibration.team
        self._wiring, self._store = record.wiring, record.calibration.scratch
        self._frees_the_record = frees_the_record
        self._reuse = Reuse(record.wiring, record.modules, record.calibration.probe, record.device)

    def sums(self, block: Block, weights: Mapping[str, Tensor], readers: tuple[Layer, ...]) -> tuple[Sums, Sums] | None:
        """The sums to fit on and those held out, for layers that read one input. None if no data reaches them."""
        first, running = readers[0], self.quantized.prepared(block)
        self._reuse.finish(block, self._wiring.finished_before[first.name])
        first_weight = self.guide.first_token_weight(weights) if self.guide else None
        guided = self.guide.token_weights(weights, self.device, self.team) if self.guide else ()
        by_output = _is_a_lone_writer(readers, self._wiring)
        sums = SplitSums(first.columns, self.device, len(self.quantized.batches), weights, self.team)
        for batch in self.quantized.batches:
            call = self.quantized.call(batch)
            try:
                with self._reuse.running(self._store, batch, [first.name]):
                    reached = run_until(running, call, self.record.modules[first.name])
            except NotReached:
                continue
            inputs = first_argument(reached.args, reached.kwargs).reshape(-1, first.columns)
            gap = None if by_output else self._input_gap(first.name, batch, inputs)
            writers = (name for name in weights if name in self._wiring.writers)
            residuals = {name: self._residual_gap(name, batch, call) for name in writers}
            if by_output:
                residuals[first.name] += self._output_gap(running.part(first.name), batch, reached)
            by_token = self.record.token_weights[batch] if residuals else None
            if guided and len(guided[batch]) == len(inputs):
                by_token = guided[batch].to(inputs.dtype, copy=True)
            by_token = with_first_tokens(by_token, first_weight, call, inputs)
            if by_token is not None:
                inputs, gap = inputs * by_token, None if gap is None else gap.mul_(by_token)
                residuals = {name: residual.mul_(by_token) for name, residual in residuals.items()}
            sums.add(batch, inputs, gap, residuals)
        return sums.totals(first.name) if sums.count_tokens() else None

    def forget_parts(self) -> None:
        """For when layers that were finished have changed again."""
        self._reuse.forget()

    def keep_outputs(self, finished: Block) -> None:
        running = self.quantized.prepared(finished)
        self._reuse.finish(finished, self._wiring.parts)

        def run(batch: int, call: Call) -> Any:
            with self._reuse.running(self._store, batch, is_last=True):
                return running.run(call)

        self.quantized.keep_outputs(run)
        self._store.drop_all("" if self._frees_the_record else QUANTIZED)

    def _input_gap(self, name: str, batch: int, inputs: Tensor) -> Tensor:
        """X_float - X. Zero where a router has sent the two streams different numbers of tokens."""
        recorded = self.record.layer_inputs[name]
        if batch in recorded:
            float_inputs = recorded[batch].reshape(-1, inputs.shape[1])
            if self._frees_the_record:
                recorded.drop(batch)
            if float_inputs.shape == inputs.shape:
                return float_inputs.sub_(inputs)
        return torch.zeros_like(inputs)

    def _output_gap(self, layer: Block, batch: int, call: Call) -> Tensor:
        """The float stream's output of the layer, less what its float weights give on this one."""
        float_output = self.record.writer_outputs[layer.name][batch]
        return float_output.sub_(layer.run_once(call)).reshape(-1, float_output.shape[-1])

    def _residual_gap(self, writer: str, batch: int, call: Call) -> Tensor:
        """The error in the residual stream where `writer` adds to it, in the units of its output."""
        hidden = first_argument(call.args, call.kwargs)
        gap = self.record.block_inputs[batch].sub_(hidden).reshape(-1, hidden.shape[-1])
        for name, factor in self._wiring.writers.items():
            if name == writer:
                break
            float_output = self.record.writer_outputs[name][batch]
            quantized_output = quantized_outputs(self._store, name, self.device)[batch]
            gap.add_(float_output.sub_(quantized_output).view_as(gap), alpha=factor)
        return gap.div_(self._wiring.writers[writer])


def _is_a_lone_writer(readers: tuple[Layer, ...], wiring: Wiring) -> bool:
    """Its output is recorded anyway, and is narrower than its input as a rule."""
    return len(readers) == 1 and readers[0].name in wiring.writers
