"""How much a part of a model suffers from rounding: the KL when that part alone is rounded to nearest."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from qtool.common.progress import tracked
from qtool.evaluation.scores import token_kl
from qtool.model.layers import Layer
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import LOGITS_AT_ONCE, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format

_BAND_WEIGHTS = 1 << 22

Part = tuple[Layer, ...]


@torch.no_grad()
def measure_parts(
    skeleton: Skeleton, weights: Weights, probes: Mapping[Part, Format], ids: Tensor
) -> dict[Part, float]:
    """One stream for each part, all carried through each block while it is in memory."""
    float_stream = Stream.start(skeleton, weights, [ids], ActivationStore())
    tables = [part for part in probes if part[0].weight_key in skeleton.outer_keys]
    streams = {
        part: Stream.start(skeleton, _with_rounded(skeleton, weights, part, probes[part]), [ids], ActivationStore())
        for part in tables
    }
    for _ in tracked("Measuring by trial", skeleton.blocks):
        block = float_stream.prepared(float_stream.load_next())
        for stream in streams.values():
            stream.advance(block)
        for part in (part for part in probes if part[0].weight_key in block.tensors):
            rounded = {each.weight_key: _rounded(each, block.tensors[each.weight_key], probes[part]) for each in part}
            streams[part] = float_stream.fork()
            streams[part].advance(block.with_tensors(rounded))
        float_stream.advance(block)
        del block
    at_once = max(1, LOGITS_AT_ONCE // skeleton.vocabulary)
    head = float_stream.head()
    expected = [logits.log_softmax(-1) for logits in float_stream.logits(at_once, head)]
    in_blocks = tracked("Scoring the parts", [part for part in probes if part not in tables])
    found = {part: _mean_kl(expected, streams[part].logits(at_once, head)) for part in in_blocks}
    del head  # each table's stream loads its own
    return found | {part: _mean_kl(expected, streams[part].logits(at_once)) for part in tables}


def _rounded(layer: Layer, weight: Tensor, format: Format) -> Tensor:
    """In bands, since a table may be the model's largest tensor by far."""
    matrix = layer.oriented(weight)
    height = max(1, _BAND_WEIGHTS // layer.columns)
    rounded = matrix.new_empty(matrix.shape, dtype=torch.float32)
    for band, place in zip(matrix.split(height), rounded.split(height), strict=True):
        place.copy_(format.quantize(band.contiguous()).decode())
    return layer.oriented(rounded).contiguous()


def _with_rounded(skeleton: Skeleton, weights: Weights, part: Part, format: Format) -> Weights:
    by_stored_name = {skeleton.stored[layer.weight_key]: layer for layer in part}  # a tied head follows its table

    def read(key: str) -> Tensor:
        if (layer := by_stored_name.get(skeleton.stored[key])) is None:
            return weights(key)
        return _rounded(layer, weights(key), format)

    return read


def _mean_kl(expected: Sequence[Tensor], found: Iterable[Tensor]) -> float:
    by_token = [token_kl(p, logits.log_softmax(-1)) for p, logits in zip(expected, found, strict=True)]
    return float(torch.cat(by_token).mean())
