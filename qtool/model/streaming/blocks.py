"""Iterates over a model's blocks with prefetching, for every pass over the model."""

from collections.abc import Iterator, Sequence

from qtool.common.progress import tracked
from qtool.model.block import Block
from qtool.model.structure.outline import CheckpointWeights, Weights
from qtool.model.structure.skeleton import Skeleton


def prefetched(skeleton: Skeleton, weights: Weights, names: Sequence[str], title: str, start: int = 0) -> Iterator[str]:
    """Yields block names, reports progress under `title`, and has the disk read the next block meanwhile."""
    for index, name in enumerate(tracked(title, names, start), start + 1):
        if index < len(names) and isinstance(weights, CheckpointWeights):
            weights.read_ahead(skeleton.keys_of(names[index]))
        yield name


def load_blocks(skeleton: Skeleton, weights: Weights, title: str, names: Sequence[str] = ()) -> Iterator[Block]:
    """Yields all blocks, or the named ones, on the model's device. Delete each one before the next loads."""
    for name in prefetched(skeleton, weights, names or skeleton.blocks, title):
        yield skeleton.load_block(name, weights, skeleton.model.device)
