"""Measures the KL and layer errors of a written model against its float source, in fp32, one block at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.common.devices import return_freed_memory
from qtool.common.progress import tracked
from qtool.evaluation.differences import kl_histogram, worst_passages
from qtool.evaluation.scores import Scores, next_token_scores, output_scores
from qtool.inputs.batches import Inputs
from qtool.model.block import Block, Call, flat_output
from qtool.model.folds import without_gains
from qtool.model.pooling import SentencePooling, is_embedder
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import LOGITS_AT_ONCE, Stream
from qtool.model.structure.outline import Weights
from qtool.model.structure.sizes import Memory, Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.model.trace import first_output, hooked
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.outputs.written import Written
from qtool.schema.report import Domain, ErrorEntry, Evaluation
from qtool.storage.checkpoint import Checkpoint

_PASSAGE_TOKENS = 128


@torch.no_grad()
def evaluate(
    skeleton: Skeleton,
    weights: Weights,
    models: Sequence[Written[Skeleton]],
    inputs: Inputs,
    folder: Path,
    new_store: Callable[[], ActivationStore],
) -> list[Evaluation]:
    """Compares each of `models` with the float model of `folder`, which must be runnable in fp32 and runs once."""
    return_freed_memory()
    float_stream = Stream.start(skeleton, weights, inputs.batches, new_store())
    runs = [_QuantizedPass(written, skeleton, inputs, new_store()) for written in models]
    for float_block in load_blocks(skeleton, weights, "Evaluating"):
        float_block = float_block.to(torch.float32)
        first_call = float_stream.call(0)
        float_stream.advance(float_block)
        for run in runs:
            run.advance(float_block, first_call, flat_output(float_stream.output(0)))
        del float_block  # before the next one loads
    return_freed_memory()
    evaluations = []
    for run in runs:
        if skeleton.continues_text and not is_embedder(folder):
            scores = next_token_scores(float_stream, run.stream, inputs)
        else:
            scores = output_scores(float_stream, run.stream, SentencePooling(folder))
        evaluations.append(_summary(scores, inputs, run.layers, run.blocks))
    return evaluations


def streamed_like(written: Written[Skeleton], skeleton: Skeleton) -> Skeleton:
    """Returns the written model's skeleton, split into the same blocks as the float model's."""
    return replace(written.outline, blocks=skeleton.blocks, shares_embeddings=skeleton.shares_embeddings)


class _QuantizedPass:
    """Runs one quantized model block by block, and collects its layer and block errors."""

    def __init__(self, written: Written[Skeleton], skeleton: Skeleton, inputs: Inputs, store: ActivationStore) -> None:
        twin = streamed_like(written, skeleton).runnable(skeleton.model.device, torch.float32)
        self.stream = Stream.start(twin, written.weights, inputs.batches, store)
        self._remaining = load_blocks(twin, written.weights, "")
        self.layers: list[ErrorEntry] = []
        self.blocks: list[ErrorEntry] = []
        self._quantized = {layer.compared_module for layer, _ in written.packed.values()}

    def advance(self, float_block: Block, call: Call, expected: Tensor) -> None:
        """Runs the next block and records its errors. The float block gave `expected` for its first input, `call`."""
        block = next(self._remaining).to(torch.float32)
        self.layers += _layer_errors(float_block, block, call, self._quantized)
        self.stream.advance(block)
        found = flat_output(self.stream.output(0))
        self.blocks.append(ErrorEntry(name=block.name, error=_finite((found - expected).norm() / expected.norm())))


def evaluation_memory(sizes: Sizes) -> Memory:
    """Estimates the evaluation's peak memory: both models' activations, and a block of each or both heads."""
    running = 4 * sizes.batch_tokens * (4 * sizes.widest + sum(layer.rows for layer in sizes.layers))
    in_a_block = sizes.stored_block_bytes + 8 * sizes.block_weights + running + sizes.mixing_bytes
    return Memory(max(in_a_block, scoring_bytes(sizes)), 2 * sizes.stream_bytes)


def scoring_bytes(sizes: Sizes) -> int:
    return sizes.embedding_weights * (8 + sizes.stored_dtype.itemsize) + 6 * 4 * LOGITS_AT_ONCE


def _summary(scores: Scores, inputs: Inputs, layers: list[ErrorEntry], blocks: list[ErrorEntry]) -> Evaluation:
    kl = torch.cat(scores.kl)
    # Tokens of one window depend on each other, so windows are the samples behind the standard error.
    samples = torch.stack([each.mean() for each in scores.kl]) if len(scores.kl) > 1 else kl
    float_ppl, ppl = (_finite(loss.mean().exp()) for loss in scores.losses) if scores.losses else (None, None)
    return Evaluation(
        measure=scores.measure,
        **_kl_figures(kl, samples, scores.agrees),
        kl_median=_finite(kl.median()),
        ppl=ppl,
        float_ppl=float_ppl,
        cosine=None if scores.cosines is None else _finite(scores.cosines.mean()),
        neighbour_overlap=scores.neighbour_overlap,
        layers=layers,
        blocks=blocks,
        kl_histogram=kl_histogram(kl),
        passages=worst_passages(scores, inputs),
        domains=_domains(scores, inputs) if inputs.domains else {},
    )


def _domains(scores: Scores, inputs: Inputs) -> dict[str, Domain]:
    agrees = scores.agrees.split([len(each) for each in scores.kl])
    found = {}
    for name in dict.fromkeys(inputs.domains):
        own = [index for index, domain in enumerate(inputs.domains) if domain == name]
        kl = torch.cat([scores.kl[index] for index in own])
        # A domain may have just two windows, so its standard error is over shorter passages.
        passages = torch.stack([part.mean() for part in kl.tensor_split(math.ceil(len(kl) / _PASSAGE_TOKENS))])
        found[name] = Domain(**_kl_figures(kl, passages, torch.cat([agrees[index] for index in own])))
    return found


def _kl_figures(kl: Tensor, samples: Tensor, agrees: Tensor) -> dict[str, Any]:
    return {
        "kl": _finite(kl.mean()),
        "kl_stderr": _finite(samples.std() / math.sqrt(len(samples))) if len(samples) > 1 else None,
        "kl_p99": _finite(kl.sort().values[math.ceil(0.99 * len(kl)) - 1]),
        "top1": float(agrees.double().mean()),
        "tokens": len(kl),
    }


def weight_errors(source: Checkpoint, written: Written) -> dict[str, float | None]:
    """Returns the relative error of each quantized tensor by its source name, for weights with no model to run."""
    errors = {}
    for name in tracked("Comparing", list(written.packed)):
        expected = source.read(name).float()
        found = written.weights(written.packed[name][0].weight_key)
        errors[name] = _relative(found.sub_(expected), expected)
    return errors


def _layer_errors(
    float_block: Block, quantized_block: Block, call: Call, quantized: Collection[str]
) -> list[ErrorEntry]:
    """Returns the relative error of each quantized layer's output, when both blocks get the float model's input."""
    expected: dict[str, Tensor] = {}
    errors: dict[str, float | None] = {}

    def keep(name: str, output: Any) -> None:
        expected.setdefault(name, _rows(output).clone())

    def compare(name: str, output: Any) -> None:
        if name not in errors and name in expected and expected[name].shape == _rows(output).shape:
            rows = expected.pop(name)
            errors[name] = _relative(rows - without_gains(rows, _rows(output)), rows)

    for block, watch in ((float_block, keep), (quantized_block, compare)):
        modules = block.submodules()
        with hooked(modules, modules.keys() & quantized, after=watch):
            block.run(call)
    return [ErrorEntry(name=name, error=error) for name, error in errors.items()]


def _rows(output: Any) -> Tensor:
    return torch.atleast_2d(first_output(output)).flatten(0, -2)


def _relative(error: Tensor, expected: Tensor) -> float | None:
    return _finite(error.norm() / expected.norm().clamp(min=SMALLEST_NORMAL))


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
