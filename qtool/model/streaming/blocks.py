"""Iterates over a model's blocks with prefetching, for every pass over the model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from qtool.common import devices
from qtool.common.progress import tracked
from qtool.model.block import Block
from qtool.model.structure.outline import CheckpointWeights, Weights
from qtool.model.structure.skeleton import Skeleton

PINNED_BLOCKS = 4
"""The most pinned memory in use, in blocks: one is copied while the next is read, and torch rounds sizes up to 2ⁿ."""


class BlockLoader:
    """Loads the named blocks onto a device. For CUDA, a thread meanwhile reads the next one into pinned memory."""

    def __init__(self, skeleton: Skeleton, weights: Weights, names: Sequence[str], device: torch.device) -> None:
        self._skeleton = skeleton
        self._weights = weights
        self._device = device
        self._following = dict(pairwise(names)) if devices.takes_pinned_memory(device) else {}
        self._reading: dict[str, Future[dict[str, Tensor]]] = {}

    def load(self, name: str) -> Block:
        """Returns a block. Any error in reading it is raised here, and not while an earlier block is in use."""
        if name in self._reading:
            pinned = self._reading.pop(name).result()
            block = self._skeleton.load_block(name, lambda key: self._copy(pinned.pop(key)), self._device)
        else:
            block = self._skeleton.load_block(name, self._weights, self._device)
        if name in self._following:
            self._start_reading(self._following[name])
        return block

    def _copy(self, pinned: Tensor) -> Tensor:
        return devices.to_device(pinned, self._device)  # torch reuses pinned memory only once its copy has ended

    def _start_reading(self, name: str) -> None:
        keys = self._skeleton.keys_of(name)
        # Other readers may depend on the caller's state, and a thread that waits for a download would delay Ctrl-C.
        if isinstance(self._weights, CheckpointWeights) and self._weights.are_on_disk(keys):
            thread = ThreadPoolExecutor(1, "qtool-prefetch")
            self._reading[name] = thread.submit(self._read_pinned, keys)
            thread.shutdown(wait=False)

    def _read_pinned(self, keys: Sequence[str]) -> dict[str, Tensor]:
        return {key: devices.pinned(self._weights(key), self._device) for key in keys}


def prefetched(skeleton: Skeleton, weights: Weights, names: Sequence[str], title: str, start: int = 0) -> Iterator[str]:
    """Yields block names, reports progress under `title`, and has the disk read the next block meanwhile."""
    for index, name in enumerate(tracked(title, names, start), start + 1):
        if index < len(names) and isinstance(weights, CheckpointWeights):
            weights.read_ahead(skeleton.keys_of(names[index]))
        yield name


def load_blocks(skeleton: Skeleton, weights: Weights, title: str, names: Sequence[str] = ()) -> Iterator[Block]:
    """Yields all blocks, or the named ones, on the model's device. Delete each one before the next loads."""
    names = names or skeleton.blocks
    loader = BlockLoader(skeleton, weights, names, skeleton.model.device)
    for name in prefetched(skeleton, weights, names, title):
        yield loader.load(name)
