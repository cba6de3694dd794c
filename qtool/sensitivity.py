"""How much each part of a model suffers from rounding: the KL when that part alone is rounded."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from qtool.evaluate import LOGITS_AT_ONCE, token_kl
from qtool.model.layers import Layer
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream
from qtool.numeric.format import Format
from qtool.progress import tracked

Part = tuple[Layer, ...]


@torch.no_grad()
def measure_parts(
    skeleton: Skeleton, weights: Weights, probes: Mapping[Part, Format], ids: Tensor, device: torch.device
) -> dict[Part, float]:
    """One stream for each part, all carried through each block while it is in memory."""
    skeleton = skeleton.runnable(device, torch.float32)  # bf16's own noise would drown the smaller parts
    exact = Stream.start(skeleton, weights, [ids], ActivationStore())
    altered = {part: _with_rounded(skeleton, weights, part, number) for part, number in probes.items()}
    tables = [part for part in probes if part[0].weight_key in skeleton.outer_keys]
    streams = {part: Stream.start(skeleton, altered[part], [ids], ActivationStore()) for part in tables}
    for _ in tracked("Measuring", skeleton.blocks):
        block = exact.prepared(exact.load_next())
        for stream in streams.values():
            stream.advance(block)
        for part in (part for part in probes if part[0].weight_key in block.tensors):
            streams[part] = exact.fork()
            rounded = {layer.weight_key: altered[part](layer.weight_key).to(device) for layer in part}
            streams[part].advance(block.with_tensors(rounded))
        exact.advance(block)
        del block
    at_once, head = max(1, LOGITS_AT_ONCE // skeleton.vocabulary), exact.head()
    expected = [logits.log_softmax(-1) for logits in exact.logits(at_once, head)]
    return {
        part: _mean_kl(expected, streams[part].logits(at_once, None if part in tables else head))
        for part in tracked("Scoring the parts", list(probes))
    }


def _with_rounded(skeleton: Skeleton, weights: Weights, part: Part, number: Format) -> Weights:
    by_stored_name = {skeleton.stored[layer.weight_key]: layer for layer in part}  # a tied head follows its table

    def read(key: str) -> Tensor:
        if (layer := by_stored_name.get(skeleton.stored[key])) is None:
            return weights(key)
        return layer.oriented(number.quantize(layer.oriented(weights(key))).decode()).contiguous()

    return read


def _mean_kl(expected: Sequence[Tensor], found: Iterable[Tensor]) -> float:
    by_token = [token_kl(p, logits.log_softmax(-1)) for p, logits in zip(expected, found, strict=True)]
    return float(torch.cat(by_token).mean())
