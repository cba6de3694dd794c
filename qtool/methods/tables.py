"""Embedding tables are rounded before the first block, so that the blocks can make up for their error."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from qtool.common.progress import tracked
from qtool.methods.head import round_head
from qtool.methods.log import Log
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Batch, Stream
from qtool.numeric.format import Format, Quantized
from qtool.numeric.sampling import evenly

_SURVEYED_BATCHES = 8


def round_tables(
    skeleton: Skeleton,
    weights: Weights,
    formats: Mapping[str, Format],
    batches: Sequence[Batch],
    new_store: Callable[[], ActivationStore],
    log: Log,
) -> dict[str, Quantized]:
    """By layer. A table that is the head too needs the head's inputs, which take a float pass through the model."""
    rounded, outer = {}, set(skeleton.outer_keys)
    for name, format in formats.items():
        layer = skeleton.layers[name]
        if layer.kind != "embedding" or layer.weight_key not in outer:
            continue
        if name != skeleton.output_table:
            rounded[name] = format.quantize(weights(layer.weight_key).to(skeleton.model.device))
            continue
        stream = Stream.start(skeleton, weights, evenly(batches, _SURVEYED_BATCHES), new_store())
        for _ in tracked("Measuring the head's inputs", skeleton.blocks):
            stream.advance(stream.load_next())
        rounded[name] = round_head(layer, weights(layer.weight_key).to(stream.device), format, stream, log)
    return rounded


def with_tables(skeleton: Skeleton, weights: Weights, tables: Mapping[str, Quantized]) -> Weights:
    """`weights`, with the rounded values of each table for as long as `tables` holds it."""

    def read(key: str) -> Tensor:
        for name, quantized in tables.items():
            if skeleton.stored[skeleton.layers[name].weight_key] == skeleton.stored[key]:
                return quantized.decode()
        return weights(key)

    return read
