"""GPTQ over a block, in the order of the data flow, so that each set of layers makes up for the rounding before it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from torch import Tensor

from qtool.methods.damping import SAMPLED_ROWS, round_with_best_damping
from qtool.methods.experts import expert_moments
from qtool.methods.gptq import Factor
from qtool.methods.log import Log
from qtool.methods.nearest import round_remaining
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.methods.sums import Moments
from qtool.methods.two_streams import FloatRecord, TwoStreams
from qtool.model.effort import Effort, Workload
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.format import Quantized

_RECORDED_HIDDEN_STATES = 8
"""Outputs of the block and of its parts, as both streams have them."""


class GptqRounding(Stage):
    needs = Needs.DATA | Needs.QUANTIZED_STREAM

    def memory(self, sizes: Sizes) -> Memory:
        held_out_hessian = 4 * sizes.most_inputs**2
        layer_inputs = sum({layer.columns for layer in sizes.layers})
        recorded_width = layer_inputs + _RECORDED_HIDDEN_STATES * sizes.hidden_size
        recorded = sizes.total_tokens * recorded_width * sizes.compute_dtype.itemsize
        return Memory(sizes.calibrating_bytes + held_out_hessian, 2 * sizes.stream_bytes + recorded)

    def effort(self, work: Workload) -> Effort:
        tokens = work.sizes.total_tokens
        sums = 2 * work.forward(tokens) + work.hessians(tokens) + Effort(1.4 * tokens * work.sizes.block_weights)
        trials = 3 * (work.factorizing + 5 * work.times_hessians(SAMPLED_ROWS))
        return sums + trials + 1.5 * work.factorizing + 3 * work.times_hessians() + work.for_each_weight(6000)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        state.hessians.clear()  # the transforms are done with them, and they are large
        shared, keeps_outputs = task.shared, Needs.FLOAT_OUTPUTS in task.needs
        record = shared.float_record or FloatRecord(state.block, task.wiring, task.data, keep_outputs=keeps_outputs)
        shared.float_record = record
        streams = TwoStreams(record, task.data, is_its_last_reader=shared.waiting == 1)
        tables = (task.layers[name] for name in state.block.submodules() if name in task.layers)
        rounded = dict(state.rounded)
        for name, table in task.matrices(state.block, (each for each in tables if each.kind == "embedding")).items():
            rounded[name] = task.formats[name].quantize(table)
        running = task.decoded(state.block, rounded).with_serving(state.serving)
        for readers in task.wiring.readers:
            weights = task.matrices(state.block, readers)
            moments = streams.moments(running, weights, readers) if weights else None
            if moments:
                results = _round_in_shares(task, weights, moments, state.output_factors)
                running = task.decoded(running, results)
                rounded |= results
            del moments  # before the next are gathered
        rounded |= _round_experts(task, expert_moments(task, running, streams.quantized))
        if task.wiring.experts:
            streams.forget_parts()
        return round_remaining(task, replace(state, rounded=rounded, streams=streams))


def _round_in_shares(
    task: BlockTask, weights: dict[str, Tensor], sums: tuple[Moments, Moments], factors: Mapping[str, Factor]
) -> dict[str, Quantized]:
    """Each process takes its share of the layers that read one input."""
    own, log = dict(task.data.team.share(list(weights.items()))), Log()
    rounded = round_with_best_damping(own, task.formats, sums, factors, log, task.shared.dampings) if own else {}
    return _of_all_processes(task, rounded, log)


def _round_experts(
    task: BlockTask, sets: Iterator[tuple[dict[str, Tensor], tuple[Moments, Moments]]]
) -> dict[str, Quantized]:
    """The processes gather the sums of one set each, together, and then each rounds its own."""
    team, log, rounded = task.data.team, Log(), dict[str, Quantized]()
    while turn := list(islice(sets, team.size)):
        for weights, sums in team.share(turn):
            rounded |= round_with_best_damping(weights, task.formats, sums, {}, log, task.shared.dampings)
    return _of_all_processes(task, rounded, log)


def _of_all_processes(task: BlockTask, own: dict[str, Quantized], own_log: Log) -> dict[str, Quantized]:
    rounded: dict[str, Quantized] = {}
    for layers, log in task.data.team.from_all((own, own_log)):
        rounded |= layers
        task.log.extend(log)
    return rounded
