"""The memory that a run is expected to need."""

import math
from dataclasses import dataclass, replace

import torch

from qtool.common.devices import machine_bytes
from qtool.evaluation.evaluate import evaluation_memory
from qtool.inputs.batches import Inputs
from qtool.methods.pipeline import Pipeline
from qtool.model.sizes import ROUNDING_BYTES, Memory, Sizes
from qtool.model.whole import whole_bytes
from qtool.planning.data import Data
from qtool.planning.float_model import FloatModel
from qtool.storage.checkpoint import Header, main_dtype

ACTIVATION_SHARE = 1 / 32
"""Stored activations beyond this share of the machine's memory go to disk, where its cache still serves them."""
ESTIMATE_MARGIN = 1.3
"""An estimate may be this many times the real peak."""

_LIBRARIES = 620 * 10**6
"""torch, transformers and numba, once imported and used."""
_ALLOCATOR_SLACK = 1.3
"""Freed memory that the allocator keeps, as a factor on what is in use."""


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    spills: bool


def footprint(model: FloatModel, pipeline: Pipeline, data: Data, compute: torch.dtype, variants: int = 1) -> Footprint:
    """The largest of the phases, each of which states its own needs."""
    stored_dtype = main_dtype(model.checkpoint.specs)
    sizes = Sizes.of(model.outline, stored_dtype)
    phases = [Memory(sizes.rounding_bytes), Memory(sizes.table_weights * stored_dtype.itemsize)]
    if data.calibration:
        looking_up = Memory(sizes.table_weights * (5 + stored_dtype.itemsize))  # as stored, as codes, and in fp32
        running = _running(sizes, data.calibration, compute)
        phases += [looking_up, _with_more_streams(pipeline.memory(running), running, variants - 1)]
    if data.evaluation:
        running = _running(sizes, data.evaluation, torch.float32)
        phases.append(_with_more_streams(evaluation_memory(running), running, variants - 1))
    if data.exam and data.exam.needs_whole_models:
        phases.append(Memory(whole_bytes(model.outline.skeleton) + sizes.table_weights * stored_dtype.itemsize))
    most_stored = max(phase.stored for phase in phases)
    # One block's output is a transformers object, which only memory can hold.
    spills = len(model.outline.blocks) > 1 and most_stored > ACTIVATION_SHARE * machine_bytes()
    in_use = max(phase.working if spills else phase.working + phase.stored for phase in phases)
    return Footprint(_LIBRARIES + math.ceil(in_use * _ALLOCATOR_SLACK), spills)


def _with_more_streams(memory: Memory, sizes: Sizes, count: int) -> Memory:
    """Each further model of a set keeps its activations, and the embeddings that it looked up."""
    return Memory(memory.working, memory.stored + 2 * count * sizes.stream_bytes)


def _running(sizes: Sizes, inputs: Inputs, dtype: torch.dtype) -> Sizes:
    batch_tokens, total_tokens = max(inputs.positions), sum(inputs.positions)
    window_tokens = min(inputs.length, batch_tokens)
    return replace(
        sizes, window_tokens=window_tokens, batch_tokens=batch_tokens, total_tokens=total_tokens, compute_dtype=dtype
    )


def bare_footprint(specs: Header) -> Footprint:
    largest = max(math.prod(spec.shape) * (spec.dtype.itemsize + ROUNDING_BYTES) for spec in specs.values())
    return Footprint(_LIBRARIES + largest, spills=False)
