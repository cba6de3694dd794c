"""The memory that a run is expected to need."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import psutil
import torch

from qtool.inputs.batches import Inputs
from qtool.model.layers import is_within
from qtool.model.skeleton import Skeleton
from qtool.recipe import Recipe
from qtool.scores import LOGITS_AT_ONCE
from qtool.storage.checkpoint import Header

ACTIVATION_SHARE = 1 / 32
"""Stored activations beyond this share of the machine's memory go to disk, where its cache still serves them."""
ESTIMATE_MARGIN = 1.3
"""An estimate may be this many times the real peak."""

_LIBRARIES = 620 * 10**6
"""torch, transformers and numba, once imported and used."""
_ALLOCATOR_SLACK = 1.3
"""Freed memory that the allocator keeps, as a factor on what is in use."""
_ROUNDING_BYTES = 16
"""For each weight of the matrix being rounded."""
_TUNING_BYTES = 40
"""For each weight of the block: its shift, Adam's two moments, gradients and copies."""
_RECORDED_HIDDEN = 8
_COPIES_IN_STORE = 3
"""The embeddings, and a block's inputs and outputs."""


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    spills: bool


def footprint(
    skeleton: Skeleton,
    dtype: torch.dtype,
    calibration: Inputs | None,
    compute: torch.dtype,
    evaluation: Inputs | None,
    recipe: Recipe,
) -> Footprint:
    """The largest of the phases. The factors count the temporary copies that each phase makes."""
    sizes = {key: tensor.numel() for key, tensor in skeleton.model.state_dict().items()}
    largest = max(skeleton.blocks, key=lambda name: sum(sizes[key] for key in skeleton.keys_of(name)))
    block = sum(sizes[key] for key in skeleton.keys_of(largest))
    within = (layer for layer in skeleton.layers.values() if is_within(layer.name, largest))
    # Experts are rounded one at a time.
    layers = [layer for layer in within if not layer.expert or layer.name.startswith(f"{layer.bank}.0.")]
    matrix = max((layer.rows * layer.columns for layer in layers), default=0)
    widest = max((max(layer.rows, layer.columns) for layer in layers), default=0)
    most_inputs = max((layer.columns for layer in layers), default=0)
    table = max(sizes[key] for key in skeleton.outer_keys or sizes)
    hidden = median_low([layer.columns for layer in layers] or [0])

    rounding = block * dtype.itemsize + matrix * _ROUNDING_BYTES
    phases = [(max(rounding, table * dtype.itemsize), 0)]
    if calibration is not None:
        hessians = 4 * sum(layer.columns**2 for layer in layers) + 8 * most_inputs**2
        running = max(calibration.positions) * widest * (4 * compute.itemsize + 8)
        stored = _COPIES_IN_STORE * sum(calibration.positions) * hidden * compute.itemsize
        if recipe.compensates:  # a second stream, the float inputs of the layers, and each stage's sums and factors
            recorded = sum({layer.columns for layer in layers}) + _RECORDED_HIDDEN * hidden
            stored = 2 * stored + sum(calibration.positions) * recorded * compute.itemsize
            hessians += 4 * most_inputs**2
        phases += [(table * (4 + dtype.itemsize), 0), (rounding + block * 8 + hessians + running, stored)]
        if recipe.tuning_steps:
            graph = max(calibration.positions) * 4 * sum(layer.rows + layer.columns for layer in layers)
            phases.append((block * _TUNING_BYTES + graph, stored))
    if evaluation is not None:
        running = max(evaluation.positions) * 4 * (4 * widest + sum(layer.rows for layer in layers))
        stored = 2 * _COPIES_IN_STORE * sum(evaluation.positions) * hidden * 4
        scoring = table * (8 + dtype.itemsize) + LOGITS_AT_ONCE * 4 * 6
        phases += [(rounding + block * 8 + running, stored), (scoring, stored)]
    # One block's output is a transformers object, which only memory can hold.
    spills = len(skeleton.blocks) > 1 and max(stored for _, stored in phases) > ACTIVATION_SHARE * machine_bytes()
    in_use = max(work + (0 if spills else stored) for work, stored in phases)
    return Footprint(_LIBRARIES + math.ceil(in_use * _ALLOCATOR_SLACK), spills)


def bare_footprint(specs: Header) -> Footprint:
    largest = max(math.prod(spec.shape) * (spec.dtype.itemsize + _ROUNDING_BYTES) for spec in specs.values())
    return Footprint(_LIBRARIES + largest, spills=False)


def machine_bytes() -> int:
    """A container's limit, where it has one."""
    with suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total
