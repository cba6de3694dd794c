"""Estimates the memory and the scratch space that a run needs."""

import math
from dataclasses import dataclass, replace

import torch

from qtool.common.devices import device_bytes, machine_bytes, takes_pinned_memory
from qtool.evaluation.evaluate import evaluation_memory
from qtool.evaluation.long_pass import long_pass_bytes
from qtool.inputs.batches import Inputs
from qtool.inputs.own_text import cache_bytes
from qtool.methods.distillation.training import STEP_TOKENS
from qtool.methods.fisher.gradients import MOST_KEPT_WINDOWS, keeps_gradients
from qtool.model.streaming.blocks import PINNED_BLOCKS
from qtool.model.streaming.stream import LOGITS_AT_ONCE, MICRO_BATCH_TOKENS
from qtool.model.structure.sizes import ROUNDING_BYTES, Memory, Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.planning.data import Data
from qtool.planning.manifest import Manifest
from qtool.planning.measuring import gradient_windows, hessian_pass_bytes
from qtool.planning.stages import pipeline_of
from qtool.schema.recipe import Recipe
from qtool.storage.checkpoint import main_dtype

ACTIVATION_SHARE = 1 / 64
"""Stored activations beyond this share of the machine's memory go to disk, where its cache still serves them."""
ESTIMATE_MARGIN = 1.3
"""An estimate may be this many times the real peak."""

_LIBRARIES = 620 * 10**6  # torch, transformers and numba, once imported and used
_PACKING_BYTES = 5  # for each weight of a matrix: its codes, and the copies that packing them makes
_DEVICE_SHARE = 0.7  # of a GPU's memory. The rest is for the estimate's error and for other programs
_ALLOCATOR_SLACK = 1.3  # freed memory that the allocator keeps, as a factor on what is in use
_MOST_HOST_SLACK = 400 * 10**6
"""The host's allocator keeps only small freed allocations: those of MoE experts, but not of a wide dense layer."""


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    spills: bool
    scratch_bytes: int = 0
    """The disk space for data that grows with the model's depth, and for the activations if they spill."""
    working_bytes: int = 0
    """The part of the peak that must be on the device."""
    stays_on_device: bool = False
    """True if the activations stay on a device that has memory of its own."""
    fits_in_files: bool = True
    """False if the blocks return custom objects, which cannot be stored on disk."""
    micro_batch_tokens: int = MICRO_BATCH_TOKENS
    staging_bytes: int = 0
    """The part of the peak that is host memory for copies to and from an accelerator."""

    def in_processes(self, count: int) -> "Footprint":
        """Returns the footprint of several processes, which split the activations but not the block or libraries."""
        each = _LIBRARIES + self.working_bytes + self.staging_bytes
        return replace(self, peak_bytes=self.peak_bytes + (count - 1) * each)


def footprint(
    manifests: list[Manifest], recipe: Recipe, data: Data, device: torch.device, compute: torch.dtype
) -> Footprint:
    """Estimates a run's peak memory, as the largest need of any of its phases."""
    skeleton = manifests[0].model.outline
    specs = manifests[0].model.checkpoint.specs
    if not isinstance(skeleton, Skeleton):
        largest = max(math.prod(spec.shape) * (spec.dtype.itemsize + ROUNDING_BYTES) for spec in specs.values())
        return Footprint(_LIBRARIES + largest, spills=False)
    stored_dtype = main_dtype(specs)
    sizes = Sizes.of(skeleton, stored_dtype, on_an_accelerator=device.type in ("cuda", "mps"))
    layers = skeleton.layers
    packs_an_embedding = any(layers[name].kind != "linear" for manifest in manifests for name in manifest.formats)
    embedding_bytes = sizes.embedding_weights * (stored_dtype.itemsize + _PACKING_BYTES * packs_an_embedding)
    rounding_bytes = ROUNDING_BYTES if device.type in ("cuda", "mps") else _PACKING_BYTES  # a CPU goes in small bands
    phases = [Memory(sizes.largest_matrix * (stored_dtype.itemsize + rounding_bytes)), Memory(embedding_bytes)]
    scratch = 0
    pipeline = pipeline_of(recipe)
    if pipeline.uses_model_statistics:
        phases.append(pipeline.rounding.memory(sizes))
    if (inputs := data.measured) and (data.sensitivity_data or pipeline.uses_model_statistics):
        running = running_sizes(sizes, inputs, compute)
        phases.append(Memory(hessian_pass_bytes(running), running.stream_bytes))
    if data.calibration and pipeline.runs_blocks:
        looking_up = Memory(embedding_bytes + 5 * sizes.embedding_weights)  # as codes and in fp32 too
        running = running_sizes(sizes, data.calibration, compute)
        phases += [looking_up, _with_more_streams(pipeline.memory(running), running, len(manifests))]
    if (inputs := data.measured) and skeleton.continues_text:
        running = running_sizes(sizes, inputs, compute)
        windows = gradient_windows(recipe, data, inputs)
        working, scratch = _whole_model_passes(recipe, running, windows, len(skeleton.blocks))
        phases.append(Memory(working))
    if data.own_windows:
        phases.append(
            Memory(2 * compute.itemsize * (sizes.embedding_weights + sizes.block_weights) + cache_bytes(sizes))
        )
    if data.evaluation:
        running = running_sizes(sizes, data.evaluation, torch.float32)
        lengths = [len(script.ids) for script in data.suite.scripts] if data.suite else []
        if lengths:
            longest = max([running.window_tokens, *(each for each in lengths if each <= MICRO_BATCH_TOKENS)])
            running = replace(running, window_tokens=longest, total_tokens=running.total_tokens + sum(lengths))
            running = replace(running, batch_tokens=max(running.batch_tokens, MICRO_BATCH_TOKENS))
        needed = evaluation_memory(running)
        if (tokens := max(lengths, default=0)) > MICRO_BATCH_TOKENS:
            needed = needed._replace(working=max(needed.working, long_pass_bytes(skeleton, tokens, device)))
        phases.append(_with_more_streams(needed, running, len(manifests)))
    if data.suite and data.suite.generates:
        phases.append(Memory(data.suite.context.whole_model.nbytes + sizes.embedding_weights * stored_dtype.itemsize))
    most_stored = max(phase.stored for phase in phases)
    # A whole decoder's output is a transformers object, which only memory can hold.
    spills = skeleton.blocks != skeleton.as_one_block().blocks and most_stored > ACTIVATION_SHARE * machine_bytes()
    in_use = max(phase.working if spills else phase.working + phase.stored for phase in phases)
    working = math.ceil(max(phase.working for phase in phases) * _ALLOCATOR_SLACK)
    stays = working + most_stored * _ALLOCATOR_SLACK < usable_bytes(device)
    scratch += most_stored if spills and not stays else 0
    has_experts = any(layer.expert for layer in sizes.layers)
    slack = math.ceil(min(in_use * (_ALLOCATOR_SLACK - 1), math.inf if has_experts else _MOST_HOST_SLACK))
    staging = PINNED_BLOCKS * sizes.stored_block_bytes if takes_pinned_memory(device) else 0
    if device.type == "mps" and pipeline.runs_blocks:  # the CPU rounds, from its own copy of a Hessian
        staging += 4 * sizes.widest_full_hessian**2
    return Footprint(_LIBRARIES + in_use + slack + staging, spills, scratch, working, stays, staging_bytes=staging)


def usable_bytes(device: torch.device) -> float:
    """Returns the GPU memory that a plan may count on, or 0 for a device that uses system RAM."""
    return _DEVICE_SHARE * (device_bytes(device) or 0)


def _whole_model_passes(recipe: Recipe, sizes: Sizes, windows: torch.Tensor, blocks: int) -> tuple[int, int]:
    """Returns the memory and the disk space that distillation and a backward pass over `windows` take."""
    length = windows.shape[1]
    total = windows.numel()
    step = max(STEP_TOKENS, sizes.window_tokens) if recipe.distillation_steps else 0
    if not (tokens := min(max(step, min(total, max(length, MICRO_BATCH_TOKENS))), sizes.total_tokens)):
        return 0, 0
    one_batch = replace(sizes, batch_tokens=tokens)
    width = sizes.compute_dtype.itemsize
    kept = min(total, MOST_KEPT_WINDOWS * length) if recipe.uses_fisher else 0
    gradients = 2 * kept * sum(layer.rows for layer in sizes.layers if keeps_gradients(layer))
    in_a_block = (12 if step else 2 + width) * sizes.block_weights + one_batch.graph_bytes + gradients
    at_the_head = (2 + width) * sizes.embedding_weights + 6 * 4 * LOGITS_AT_ONCE
    return max(in_a_block, at_the_head), blocks * (gradients + width * sizes.hidden_size * max(total, step))


def _with_more_streams(memory: Memory, sizes: Sizes, models: int) -> Memory:
    """Adds the activations and looked-up embeddings of every model of a set but the first."""
    return Memory(memory.working, memory.stored + 2 * (models - 1) * sizes.stream_bytes)


def running_sizes(sizes: Sizes, inputs: Inputs, dtype: torch.dtype) -> Sizes:
    most = max(inputs.positions)
    sizes = replace(sizes, compute_dtype=dtype)
    return replace(sizes, window_tokens=min(inputs.length, most), batch_tokens=most, total_tokens=sum(inputs.positions))
