"""Splits a model between a GPU and system memory for llama.cpp. MoE experts leave the GPU first, then whole blocks."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from qtool.model.structure.running_shape import RunningShape, block_of
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.runners import LlamaCpp
from qtool.planning.manifest import Manifest

_SPARE = 0.02  # a share of the weights, for fragmentation


class Allocation(NamedTuple):
    """The bytes that a loader allocates on one device."""

    weights: int
    cache: int
    buffers: int
    extra: int = 0
    """The loader's program in system memory, or the largest tensor that a GPU copies in to read a long prompt."""

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers

    @property
    def reserve(self) -> int:
        """The memory to keep free beside the total."""
        return self.extra + math.ceil(_SPARE * self.weights)


class Split(NamedTuple):
    gpu: Allocation
    host: Allocation = Allocation(0, 0, 0)
    gpu_layers: int | None = None
    cpu_moe_layers: int = 0


@dataclass(frozen=True)
class _Weights:
    """The bytes of a model's tensors, by where llama.cpp can put them."""

    by_block: Counter[int]
    experts_by_block: Counter[int]
    largest_dense: int
    largest_stack: int
    embeddings: int
    """The lookup tables, which always stay in system memory."""
    tied_head: int
    """The GPU's own copy of an embedding that is the head too."""

    @classmethod
    def of(cls, manifest: Manifest) -> "_Weights":
        skeleton = manifest.model.outline
        assert isinstance(skeleton, Skeleton)
        specs = {key: manifest.specs_of(skeleton.stored[key]) for key in skeleton.text_keys if key in skeleton.shapes}
        sizes = {key: sum(spec.nbytes for spec in own.values()) for key, own in specs.items()}
        by_block = Counter[int]()
        experts = Counter[int]()
        for key, size in sizes.items():
            if (block := block_of(key)) is not None:
                by_block[block] += size
                experts[block] += size * (".experts." in key)
        stacks = Counter[str]()
        for layer in skeleton.layers.values():
            if layer.kind == "linear":
                stacks[layer.stack_pattern] += sizes.get(layer.weight_key, 0)
        dense = (layer for layer in skeleton.layers.values() if layer.kind == "linear" and not layer.expert)
        tables = [layer.weight_key for layer in skeleton.layers.values() if layer.kind == "embedding"]
        head = skeleton.stored.get(f"{skeleton.output_embedding}.weight")
        return cls(
            by_block,
            experts,
            largest_dense=max((stacks[layer.stack_pattern] for layer in dense), default=0),
            largest_stack=max(stacks.values(), default=0),
            embeddings=sum(sizes.get(key, 0) for key in tables),
            tied_head=sum(sizes.get(key, 0) for key in tables if skeleton.stored[key] == head),
        )


def splits(manifest: Manifest, file_bytes: int, runner: LlamaCpp, shape: RunningShape, context: int) -> Iterator[Split]:
    """Yields the ways to split a model, from the one that keeps the most on the GPU to the one that keeps the least."""
    weights = _Weights.of(manifest)
    blocks = len(shape.recurrent_by_block)
    with_experts = [block + 1 for block in range(blocks) if weights.experts_by_block[block]]
    steps = [(count, 0) for count in (0, *with_experts)]
    # With per-layer inputs, each block on the GPU would get a copy of them all, which takes more than a block frees.
    if not shape.beside_every_block:
        steps += [(max(with_experts, default=0), count) for count in range(1, blocks + 1)]
    for expert_blocks, host_blocks in steps:
        moved = weights.embeddings + sum(weights.by_block[block] for block in range(host_blocks))
        moved += sum(weights.experts_by_block[block] for block in range(host_blocks, expert_blocks))
        staged = weights.largest_stack if expert_blocks else weights.largest_dense if host_blocks else 0
        buffers = runner.split_overhead_bytes(
            shape, context, moves_experts=expert_blocks > 0, moves_blocks=host_blocks > 0
        )
        gpu_cache = runner.cache_bytes(shape.of_blocks(range(host_blocks, blocks)), context)
        gpu = Allocation(file_bytes - moved + weights.tied_head, gpu_cache, buffers[0], staged)
        host_cache = runner.cache_bytes(shape.of_blocks(range(host_blocks)), context)
        host = Allocation(moved, host_cache, buffers[1], runner.program_bytes(shape))
        # The head counts as a layer, and is the last to leave.
        yield Split(gpu, host, runner.blocks_in_file + 1 - host_blocks if host_blocks else None, expert_blocks)
