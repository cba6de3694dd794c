"""Compares two streams inside a block: the float model's, and the one through everything rounded so far."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.methods.statistics.accumulator import HessianAccumulator, LayerStatistics
from qtool.methods.statistics.calibration import Calibration, Flow
from qtool.methods.statistics.reuse import QUANTIZED, Reuse, output_keeper, quantized_outputs
from qtool.methods.token_weights import weights_by_size, with_first_tokens
from qtool.model.block import Block, Call
from qtool.model.intercept import NotReached, run_until
from qtool.model.layers import Layer
from qtool.model.streaming.store import PerBatch
from qtool.model.trace import BlockGraph, first_argument, first_output
from qtool.numeric.products import linear


class FloatRecord:
    """The float stream runs through the block once, and leaves what the quantized streams are compared with."""

    def __init__(self, block: Block, graph: BlockGraph, calibration: Calibration) -> None:
        self.device = next(iter(block.tensors.values())).device
        self.graph = graph
        self.modules = block.submodules()
        self.calibration = calibration
        kept = partial(PerBatch, calibration.scratch, device=self.device)
        first_layers = [
            input_group[0].name for input_group in graph.input_groups if not _is_a_lone_projection(input_group, graph)
        ]
        self.layer_inputs = {name: kept(f"input-{name}") for name in first_layers}
        self.projection_outputs = {name: kept(f"output-{name}") for name in graph.residual_projections}
        self.block_inputs = kept("block-input")
        self.token_weights = kept("token-weights")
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
            for name, outputs in self.projection_outputs.items():
                hooks.enter_context(self.modules[name].register_forward_hook(output_keeper(outputs, batch)))
            output = block.run(call)
        if self.graph.residual_projections:
            self.block_inputs.put(batch, first_argument(call.args, call.kwargs))
            self.token_weights.put(batch, weights_by_size(first_output(output)))
        return output


class TwoStreams:
    """A quantized stream beside the record of the float one. It is run up to each set of layers in turn."""

    def __init__(self, record: FloatRecord, quantized: Flow, frees_the_record: bool) -> None:
        self.record = record
        self.quantized = quantized
        self.device = record.device
        self.fisher = record.calibration.fisher
        self.process_group = record.calibration.process_group
        self._graph = record.graph
        self._store = record.calibration.scratch
        self._frees_the_record = frees_the_record
        self._reuse = Reuse(record.graph, record.modules, record.calibration.probe, record.device)

    def statistics(
        self, running: Block, weights: Mapping[str, Tensor], input_group: tuple[Layer, ...]
    ) -> LayerStatistics:
        """For layers that read one input. `weights` are those to be rounded, as [rows, columns]."""
        first = input_group[0]
        by_output = _is_a_lone_projection(input_group, self._graph)
        # gapᵀ X is as large as the Hessian. For layers that narrow, the error in their outputs is the smaller.
        has_input_error = not by_output and sum(map(len, weights.values())) > first.columns
        residual_projections = [name for name in weights if name in self._graph.residual_projections]
        rows = {name: len(weights[name]) for name in (residual_projections if has_input_error else weights)}
        batches = self.process_group.total(len(self.quantized.batches))
        sums = HessianAccumulator(first.columns, self.device, self.process_group, batches, rows, has_input_error)
        weigh = self.token_weights(weights)
        for batch, call, reached in self.calls_of(first.name, running):
            inputs = first_argument(reached.args, reached.kwargs).reshape(-1, first.columns)
            errors = {
                name: self._residual_error(batch, call, name) / self._graph.residual_projections[name]
                for name in residual_projections
            }
            input_error = None if by_output else self._input_error(first.name, batch, inputs)
            if input_error is None:
                errors[first.name] += self._output_error(running.part(first.name), batch, reached)
            elif not has_input_error:
                through = {name: linear(input_error, weight.to(input_error.dtype)) for name, weight in weights.items()}
                input_error = None
                errors = {name: own + errors.get(name, 0) for name, own in through.items()}
            if (by_token := weigh(batch, call, inputs)) is not None:
                inputs = inputs * by_token
                input_error = None if input_error is None else input_error.mul_(by_token)
                errors = {name: error.mul_(by_token) for name, error in errors.items()}
            del call, reached
            sums.add(inputs, input_error, errors)
            del inputs, input_error, errors  # before the next micro-batch runs
        return sums.statistics(first.name)

    def calls_of(self, module: str, running: Block) -> Iterator[tuple[int, Call, Call]]:
        """Each micro-batch that reaches a layer or an experts module, with the block's arguments and the module's."""
        self._reuse.finish(running, self._graph.finished_before[module])
        for batch in self.quantized.batches:
            with suppress(NotReached):
                yield batch, *self._reach(module, running, batch)

    def token_weights(self, modules: Collection[str]) -> Callable[[int, Call, Tensor], Tensor | None]:
        """Gives how much an error in these modules counts at each of the rows that a micro-batch brings them."""
        first_weight = self.fisher.first_token_weight(modules) if self.fisher else None
        guided = self.fisher.token_weights(modules, self.device, self.process_group) if self.fisher else ()

        def weigh(batch: int, call: Call, rows: Tensor) -> Tensor | None:
            by_token = self.record.token_weights[batch] if self._graph.residual_projections.keys() & modules else None
            if guided and len(guided[batch]) == len(rows):
                by_token = guided[batch].to(rows.dtype, copy=True)
            return with_first_tokens(by_token, first_weight, call, rows)

        return weigh

    def errors_after(self, running: Block, projection: str) -> Iterator[tuple[int, Tensor]]:
        """The error in the block's output for each micro-batch, in the units of this writer's output."""
        for batch in self.quantized.batches:
            call = self.quantized.call(batch)
            with self._reuse.running(self._store, batch):
                running.run(call)
            yield batch, self._residual_error(batch, call).div_(self._graph.residual_projections[projection])

    def forget_from(self, module: str) -> None:
        """For a module whose weights change after those of later layers."""
        self._reuse.keep_only(self._graph.finished_before[module])

    def keep_outputs(self, finished: Block) -> None:
        running = self.quantized.prepared(finished)
        self._reuse.finish(finished, self._graph.parts)

        def run(batch: int, call: Call) -> Any:
            with self._reuse.running(self._store, batch, is_last=True):
                return running.run(call)

        self.quantized.keep_outputs(run)
        self._store.drop_all("" if self._frees_the_record else QUANTIZED)

    def _reach(self, module: str, running: Block, batch: int) -> tuple[Call, Call]:
        call = self.quantized.call(batch)
        with self._reuse.running(self._store, batch, [module]):
            return call, run_until(running, call, self.record.modules[module])

    def _input_error(self, name: str, batch: int, inputs: Tensor) -> Tensor:
        """X_float - X. Zero where a router has sent the two streams different numbers of tokens."""
        recorded = self.record.layer_inputs[name]
        if batch in recorded:
            float_inputs = recorded[batch].reshape(-1, inputs.shape[1])
            if self._frees_the_record:
                recorded.drop(batch)
            if float_inputs.shape == inputs.shape:
                return float_inputs.sub_(inputs)
        return torch.zeros_like(inputs)

    def _output_error(self, layer: Block, batch: int, call: Call) -> Tensor:
        """The float stream's output of the layer, less what its float weights give on this one."""
        float_output = self.record.projection_outputs[layer.name][batch]
        return float_output.sub_(layer.run_once(call)).reshape(-1, float_output.shape[-1])

    def _residual_error(self, batch: int, call: Call, projection: str | None = None) -> Tensor:
        """The error in the residual stream where `projection` adds to it, or else at the block's end."""
        hidden = first_argument(call.args, call.kwargs)
        input_error = self.record.block_inputs[batch].sub_(hidden).reshape(-1, hidden.shape[-1])
        for name, factor in self._graph.residual_projections.items():
            if name == projection:
                break
            float_output = self.record.projection_outputs[name][batch]
            quantized_output = quantized_outputs(self._store, name, self.device)[batch]
            input_error.add_(float_output.sub_(quantized_output).view_as(input_error), alpha=factor)
        return input_error


def _is_a_lone_projection(input_group: tuple[Layer, ...], graph: BlockGraph) -> bool:
    """Its output is recorded anyway, and is narrower than its input as a rule."""
    return len(input_group) == 1 and input_group[0].name in graph.residual_projections
