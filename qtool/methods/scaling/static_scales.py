"""Searches the static scales of layers' inputs and of the KV cache, on the calibration data."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.methods.calibration.data import Calibration
from qtool.methods.log import Log
from qtool.methods.server import Server
from qtool.methods.statistics.samples import Sample, sample_inputs
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.serving import CacheRounding, InputRounding, Serving, filter_cache
from qtool.model.trace import BlockGraph
from qtool.numeric.format import Format, InputFormat
from qtool.numeric.input_formats import FP8_STATIC

_REACHES = (2.0, 1.5, 1.25, 1.0, 0.7, 0.5, 0.25, 0.125)
"""The candidate ranges of a scale, as multiples of the largest value that was seen."""
_TOLERANCE = 1.03
"""The widest range wins whose error is within this factor of the least, since other data will have other peaks."""
_PEAK_IF_UNREACHED = 448.0


def static_scales(
    block: Block, graph: BlockGraph, formats: Mapping[str, Format], data: Calibration, server: Server, log: Log
) -> Serving:
    flow = data.float_stream
    modules = block.submodules()
    dtype = server.scale_dtype
    sets = []
    watched: dict[str, Sample] = {}
    for layers, sampled, format in _sharing_a_scale(graph, formats):
        sets.append((layers, format, sample := Sample(len(flow.batches) * len(sampled))))
        watched |= dict.fromkeys(sampled, sample)
    caches = {name: (Sample(len(flow.batches)), Sample(len(flow.batches))) for name in modules if name in server.cached}
    with ExitStack() as hooks:
        for name, pair in caches.items():
            hooks.enter_context(filter_cache(modules[name], partial(_sample_cache, *pair)))
        sample_inputs(block, flow, flow.batches, watched)
    for sample in chain((sample for *_, sample in sets), *caches.values()):
        sample.pool(data.process_group)
    serving: dict[str, InputRounding | CacheRounding] = {}
    for layers, format, sample in sets:
        scale = _best_scale(format, sample, layers[0].name, dtype)
        serving |= {layer.name: InputRounding(format, scale) for layer in layers}
        if not sample:
            log.note([layer.name for layer in layers], "its input scale is a guess, since no data reached it")
    for name, pair in caches.items():
        if not all(pair):
            raise InputError(f"{name} does not put its keys and values in a cache as most do. Drop --kv-cache.")
        serving[name] = CacheRounding(*(_best_scale(FP8_STATIC, sample, name, dtype) for sample in pair))
    return serving


def _sharing_a_scale(
    graph: BlockGraph, formats: Mapping[str, Format]
) -> Iterator[tuple[list[Layer], list[str], InputFormat]]:
    """Yields the layers that share an input scale, the ones whose inputs to sample, and their input format."""
    # A set has one input, or is all of a module's experts, to which vLLM would give their largest scale anyway.
    sets = [[input_group] for input_group in graph.input_groups]
    for input_groups in graph.experts.values():
        sets += [input_groups[::2], input_groups[1::2]]  # the inward layers, and the down projections
    for input_groups in sets:
        layers = [layer for input_group in input_groups for layer in input_group if layer.name in formats]
        inputs = {layer: formats[layer.name].inputs for layer in layers}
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
    rows, row_weights = sample.weighted(name)
    peak = float(rows.abs().max()) or _PEAK_IF_UNREACHED
    scales = [format.scale_for(peak * reach, dtype) for reach in _REACHES]
    errors = [float((format.round(rows, scale) - rows).square_().sum(1) @ row_weights) for scale in scales]
    return next(scale for scale, error in zip(scales, errors, strict=True) if error <= _TOLERANCE * min(errors))
