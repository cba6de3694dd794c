"""How much each part of a model suffers from rounding: the KL when that part alone is rounded."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from qtool.common.progress import tracked
from qtool.evaluation.scores import token_kl
from qtool.methods.cholesky import Factor, factorize
from qtool.methods.gptq.algorithm import round_matrix
from qtool.methods.statistics.hessians import gather_hessians
from qtool.model.layers import Layer
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import LOGITS_AT_ONCE, Stream, micro_batches
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.model.trace import trace_wiring
from qtool.numeric.format import Format

_DAMPING = 0.25

Part = tuple[Layer, ...]


@torch.no_grad()
def measure_parts(
    skeleton: Skeleton,
    weights: Weights,
    probes: Mapping[Part, Format],
    ids: Tensor,
    calibration: Tensor | None,
    device: torch.device,
) -> dict[Part, float]:
    """One stream for each part, all carried through each block while it is in memory.

    With `calibration` windows the parts are rounded with compensation, which helps some far more than others.
    """
    skeleton = skeleton.runnable(device, torch.float32)  # bf16's own noise would drown the smaller parts
    float_stream = Stream.start(skeleton, weights, [ids], ActivationStore())
    data = (
        None if calibration is None else Stream.start(skeleton, weights, micro_batches(calibration), ActivationStore())
    )
    tables = [part for part in probes if part[0].weight_key in skeleton.outer_keys]
    streams = {
        part: Stream.start(skeleton, _with_rounded(skeleton, weights, part, probes[part]), [ids], ActivationStore())
        for part in tables
    }
    for _ in tracked("Measuring", skeleton.blocks):
        block = float_stream.prepared(float_stream.load_next())
        hessians: dict[str, Tensor] = {}
        if data:
            with gather_hessians(
                block, trace_wiring(block, skeleton.layers, float_stream.call(0)), skeleton.layers, hessians
            ):
                data.advance(block)
        for stream in streams.values():
            stream.advance(block)
        for part in (part for part in probes if part[0].weight_key in block.tensors):
            factor = cache(partial(factorize, dampings=_DAMPING))  # layers with one input have one Hessian
            rounded = {}
            for layer in part:
                found = factor(hessians[layer.name]) if layer.name in hessians else None
                rounded[layer.weight_key] = _rounded(layer, block.tensors[layer.weight_key], probes[part], found)
            streams[part] = float_stream.fork()
            streams[part].advance(block.with_tensors(rounded))
        float_stream.advance(block)
        del block
    at_once, head = max(1, LOGITS_AT_ONCE // skeleton.vocabulary), float_stream.head()
    expected = [logits.log_softmax(-1) for logits in float_stream.logits(at_once, head)]
    return {
        part: _mean_kl(expected, streams[part].logits(at_once, None if part in tables else head))
        for part in tracked("Scoring the parts", list(probes))
    }


def _rounded(layer: Layer, weight: Tensor, format: Format, factor: Factor | None) -> Tensor:
    matrix = layer.oriented(weight).float().contiguous()
    quantized = round_matrix(matrix, factor, format) if factor else format.quantize(matrix)
    return layer.oriented(quantized.decode()).contiguous()


def _with_rounded(skeleton: Skeleton, weights: Weights, part: Part, format: Format) -> Weights:
    by_stored_name = {skeleton.stored[layer.weight_key]: layer for layer in part}  # a tied head follows its table

    def read(key: str) -> Tensor:
        if (layer := by_stored_name.get(skeleton.stored[key])) is None:
            return weights(key)
        return _rounded(layer, weights(key), format, None)

    return read


def _mean_kl(expected: Sequence[Tensor], found: Iterable[Tensor]) -> float:
    by_token = [token_kl(p, logits.log_softmax(-1)) for p, logits in zip(expected, found, strict=True)]
    return float(torch.cat(by_token).mean())
