"""GPTQ over a block, in the order of the data flow, so that each set of layers makes up for the rounding before it."""

from dataclasses import replace

from qtool.methods.damping import round_with_best_damping
from qtool.methods.experts import expert_moments
from qtool.methods.nearest import round_remaining
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.methods.two_streams import FloatRecord, TwoStreams
from qtool.model.sizes import Memory, Sizes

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
                results = round_with_best_damping(
                    weights, task.formats, moments, state.output_factors, task.log, shared.dampings
                )
                running = task.decoded(running, results)
                rounded |= results
            del moments  # before the next are gathered
        for weights, sums in expert_moments(task, running, streams.quantized):
            rounded |= round_with_best_damping(weights, task.formats, sums, {}, task.log, shared.dampings)
        if task.wiring.experts:
            streams.forget_parts()
        return round_remaining(task, replace(state, rounded=rounded, streams=streams))
