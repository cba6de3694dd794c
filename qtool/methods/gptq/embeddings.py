"""Rounds embeddings before the first block, so that the blocks can correct their error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from qtool.methods.fisher.gradients import HEAD_BATCHES, FisherGradients
from qtool.methods.gptq.head import round_head
from qtool.methods.log import Log
from qtool.methods.placement import rounding_device
from qtool.methods.statistics.source import Flow
from qtool.model.block import Call
from qtool.model.plain import Samples
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Batch, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format, Quantized
from qtool.numeric.sampling import evenly


@dataclass(frozen=True)
class Embeddings:
    """Rounds each model's embeddings. The models of a set share the float pass, and results in the same format."""

    skeleton: Skeleton
    weights: Weights
    batches: Sequence[Batch]
    new_store: Callable[[], ActivationStore]
    fisher: FisherGradients | None
    _latest: dict[str, Quantized] = field(default_factory=dict)

    def rounded(self, formats: Mapping[str, Format], log: Log) -> dict[str, Quantized]:
        layers = self.skeleton.layers
        outer = set(self.skeleton.outer_keys)
        names = [name for name in formats if layers[name].kind == "embedding" and layers[name].weight_key in outer]
        for name in names:
            if name not in self._latest or self._latest[name].format != formats[name]:
                self._latest[name] = self._round(name, formats[name], log)
        return {name: self._latest[name] for name in names}

    def _round(self, name: str, format: Format, log: Log) -> Quantized:
        layer = self.skeleton.layers[name]
        device = self.skeleton.model.device
        if name != self.skeleton.output_embedding:
            return format.quantize(self.weights(layer.weight_key).to(rounding_device(device)))
        stream = self._at_the_head  # before the weight is loaded
        return round_head(layer, self.weights(layer.weight_key).to(device), format, stream, log)

    @cached_property
    def _at_the_head(self) -> Flow:
        """The float activations after the last block, which GPTQ needs for an embedding that is tied to the head."""
        if self.fisher:
            return Samples([Call((hidden,)) for hidden in self.fisher.head_inputs(self.skeleton.model.device)], {})
        batches = evenly(self.batches, HEAD_BATCHES)
        stream = Stream.start(self.skeleton, self.weights, batches, self.new_store())
        return stream.run_to_the_end("Measuring the head's inputs")


def with_embeddings(skeleton: Skeleton, weights: Weights, embeddings: Mapping[str, Quantized]) -> Weights:
    """Returns a weight reader that gives the rounded values of each embedding while `embeddings` holds it."""

    def read(key: str) -> Tensor:
        for name, quantized in embeddings.items():
            if skeleton.stored[skeleton.layers[name].weight_key] == skeleton.stored[key]:
                return quantized.decode()
        return weights(key)

    return read
