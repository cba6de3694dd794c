"""Embedding tables are rounded before the first block, so that the blocks can make up for their error."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from torch import Tensor

from qtool.methods.gptq.head import round_head
from qtool.methods.log import Log
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Batch, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format, Quantized
from qtool.numeric.sampling import evenly

_SAMPLED_BATCHES = 8


class Embeddings:
    """The models of a set share the float pass, and a table that they round to one format."""

    def __init__(
        self, skeleton: Skeleton, weights: Weights, batches: Sequence[Batch], new_store: Callable[[], ActivationStore]
    ) -> None:
        self._skeleton = skeleton
        self._weights = weights
        self._batches = batches
        self._new_store = new_store
        self._latest: dict[str, Quantized] = {}

    def rounded(self, formats: Mapping[str, Format], log: Log) -> dict[str, Quantized]:
        """By layer."""
        layers = self._skeleton.layers
        outer = set(self._skeleton.outer_keys)
        names = [name for name in formats if layers[name].kind == "embedding" and layers[name].weight_key in outer]
        for name in names:
            if name not in self._latest or self._latest[name].format != formats[name]:
                self._latest[name] = self._round(name, formats[name], log)
        return {name: self._latest[name] for name in names}

    def _round(self, name: str, format: Format, log: Log) -> Quantized:
        layer = self._skeleton.layers[name]
        device = self._skeleton.model.device
        if name != self._skeleton.output_table:
            return format.quantize(self._weights(layer.weight_key).to(device))
        stream = self._at_the_head
        return round_head(layer, self._weights(layer.weight_key).to(device), format, stream, log)

    @cached_property
    def _at_the_head(self) -> Stream:
        """A table that is the head too needs the head's inputs."""
        batches = evenly(self._batches, _SAMPLED_BATCHES)
        stream = Stream.start(self._skeleton, self._weights, batches, self._new_store())
        return stream.run_to_the_end("Measuring the head's inputs")


def with_embeddings(skeleton: Skeleton, weights: Weights, tables: Mapping[str, Quantized]) -> Weights:
    """`weights`, with the rounded values of each table for as long as `tables` holds it."""

    def read(key: str) -> Tensor:
        for name, quantized in tables.items():
            if skeleton.stored[skeleton.layers[name].weight_key] == skeleton.stored[key]:
                return quantized.decode()
        return weights(key)

    return read
