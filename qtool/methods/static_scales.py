"""The stored scales of layers' inputs and of the KV cache, searched on the calibration data."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.methods.samples import Sample, sample_inputs
from qtool.methods.stage import BlockState, BlockTask, Needs, Stage
from qtool.model.layers import Layer
from qtool.model.serving import CacheRounding, InputRounding, filter_cache
from qtool.model.sizes import Memory, Sizes
from qtool.numeric.input_formats import FP8_STATIC, InputFormat

_REACHES = (2.0, 1.5, 1.25, 1.0, 0.7, 0.5, 0.25, 0.125)
"""The largest value that a scale can hold, as a multiple of the largest that was seen."""
_TOLERANCE = 1.03
"""Other data will have other peaks, so the widest reach wins whose error is within this factor of the least."""
_PEAK_IF_UNREACHED = 448.0


class StaticScales(Stage):
    needs = Needs.DATA | Needs.WAITING_STREAM

    def memory(self, sizes: Sizes) -> Memory:
        return Memory(sizes.calibrating_bytes, sizes.stream_bytes)

    def run(self, task: BlockTask, state: BlockState) -> BlockState:
        flow, modules, dtype = task.data.float_stream, state.block.submodules(), task.server.scale_dtype
        sets = []
        watched: dict[str, Sample] = {}
        for layers, sampled, format in _sharing_a_scale(task):
            sets.append((layers, format, sample := Sample(len(flow.batches) * len(sampled))))
            watched |= dict.fromkeys(sampled, sample)
        caches = {
            name: (Sample(len(flow.batches)), Sample(len(flow.batches)))
            for name in modules
            if name in task.server.cached
        }
        with ExitStack() as hooks:
            for name, pair in caches.items():
                hooks.enter_context(filter_cache(modules[name], partial(_sample_cache, *pair)))
            sample_inputs(state.block, flow, flow.batches, watched)
        for sample in chain((sample for *_, sample in sets), *caches.values()):
            sample.pool(task.data.team)
        serving = dict(state.serving)
        for layers, format, sample in sets:
            scale = _best_scale(format, sample, layers[0].name, dtype)
            serving |= {layer.name: InputRounding(format, scale) for layer in layers}
            if not sample:
                task.log.note([layer.name for layer in layers], "its input scale is a guess, since no data reached it")
        for name, pair in caches.items():
            if not all(pair):
                raise InputError(f"{name} does not put its keys and values in a cache as most do. Drop --kv-cache.")
            serving[name] = CacheRounding(*(_best_scale(FP8_STATIC, sample, name, dtype) for sample in pair))
        return replace(state, serving=serving)


def _sharing_a_scale(task: BlockTask) -> Iterator[tuple[list[Layer], list[str], InputFormat]]:
    """Each set's layers, those whose inputs to sample, and its format.

    A set has one input, or else is all of a module's experts, to which vLLM would give their largest scale anyway.
    """
    sets = [[readers] for readers in task.wiring.readers]
    for reader_sets in task.wiring.experts.values():
        sets += [reader_sets[::2], reader_sets[1::2]]  # the inward layers, and the down projections
    for reader_sets in sets:
        layers = [layer for readers in reader_sets for layer in readers if layer.name in task.formats]
        inputs = {layer: task.formats[layer.name].inputs for layer in layers}
        for format in dict.fromkeys(each for each in inputs.values() if each and each.is_static):
            own = [layer for layer in layers if inputs[layer] == format]
            yield own, [layer.name for layer in own if layer.expert or layer is own[0]], format


def _sample_cache(of_keys: Sample, of_values: Sample, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    of_keys.add(keys)
    of_values.add(values)
    return keys, values


def _best_scale(format: InputFormat, sample: Sample, name: str, dtype: torch.dtype) -> float:
    if not sample:
        return format.scale_for(_PEAK_IF_UNREACHED, dtype)
    rows, shares = sample.weighted(name)
    peak = float(rows.abs().max()) or _PEAK_IF_UNREACHED
    scales = [format.scale_for(peak * reach, dtype) for reach in _REACHES]
    errors = [float((format.round(rows, scale) - rows).square_().sum(1) @ shares) for scale in scales]
    return next(scale for scale, error in zip(scales, errors, strict=True) if error <= _TOLERANCE * min(errors))
