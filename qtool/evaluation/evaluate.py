"""Measures the KL and layer errors of a written model against its float source, one block at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.common.devices import return_freed_memory
from qtool.common.progress import tracked
from qtool.evaluation.differences import kl_histogram, worst_passages
from qtool.evaluation.float_cache import FloatCache, batch_identity
from qtool.evaluation.products import FastBlock, fast_head
from qtool.evaluation.scores import Scores, next_token_scores, output_scores
from qtool.evaluation.teacher_forcing import Prediction, ScriptBatches
from qtool.inputs.batches import Inputs
from qtool.model.block import Call, flat_output
from qtool.model.folds import without_gains
from qtool.model.pooling import SentencePooling, is_embedder
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import LOGITS_AT_ONCE, Batch, Stream, is_plain, micro_batches
from qtool.model.structure.outline import Weights
from qtool.model.structure.sizes import Memory, Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.model.trace import first_output, hooked
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.outputs.written import Written
from qtool.schema.report import Domain, ErrorEntry, Evaluation
from qtool.storage.checkpoint import Checkpoint

_PASSAGE_TOKENS = 128
_SMALL_BATCH_TOKENS = 512


class ModelFigures(NamedTuple):
    """One quantized model's figures, with its own and the float model's predictions for each script."""

    evaluation: Evaluation
    float_predictions: list[list[Prediction]]
    predictions: list[list[Prediction]]
    divergences: Sequence[list[float]] = ()


@dataclass(frozen=True)
class Workload:
    """What every model of an evaluation runs, in a single pass over its blocks."""

    inputs: Inputs
    scripts: ScriptBatches
    product_dtype: torch.dtype

    @property
    def batches(self) -> list[Batch]:
        return [*self.inputs.batches, *self.scripts.batches]

    def run(self, block: FastBlock, batch: int, call: Call) -> Any:
        among_scripts = batch - len(self.inputs.batches)
        shared = self.scripts.prefixes[among_scripts] if among_scripts >= 0 else None
        return block.run(call, shared)


@torch.no_grad()
def evaluate(
    skeleton: Skeleton,
    weights: Weights,
    models: Sequence[Written[Skeleton]],
    work: Workload,
    folder: Path,
    new_store: Callable[[], ActivationStore],
    cache: FloatCache,
) -> list[ModelFigures]:
    """Compares each of `models` with the float model of `folder`, which must be runnable in fp32 and runs once."""
    return_freed_memory()
    inputs = _in_small_batches(work.inputs, skeleton.model.device)
    work = replace(work, inputs=inputs)
    reference = _FloatPass(skeleton, weights, work, new_store(), cache)
    runs = [_QuantizedPass(written, skeleton, work, new_store()) for written in models]
    compared = {name for run in runs for name in run.quantized}
    for _ in skeleton.blocks:
        traced = reference.advance(compared)
        for run in runs:
            run.advance(traced)
        del traced  # before the next is made
    reference.finish()
    return_freed_memory()
    if not skeleton.continues_text or is_embedder(folder):
        scores = (output_scores(reference.stream, run.stream, SentencePooling(folder)) for run in runs)
        return [ModelFigures(_summary(each, inputs, run), [], []) for each, run in zip(scores, runs, strict=True)]
    with fast_head(reference.stream, work.product_dtype) as float_head:
        expected = work.scripts.predictions(reference.stream, float_head)

        def measured(run: _QuantizedPass) -> ModelFigures:
            with fast_head(run.stream, work.product_dtype) as head:
                scores = next_token_scores(reference.stream, run.stream, (float_head, head), inputs)
                divergences = work.scripts.divergences((reference.stream, run.stream), (float_head, head))
                predictions = work.scripts.predictions(run.stream, head)
                return ModelFigures(_summary(scores, inputs, run), expected, predictions, divergences)

        return [measured(run) for run in runs]


def _in_small_batches(inputs: Inputs, device: torch.device) -> Inputs:
    """Splits the first batch of text, which runs again for the layers' errors. A CPU is faster with all split."""
    batches: list[Batch] = []
    for batch in inputs.batches:
        if list(batch) == ["input_ids"] and (device.type == "cpu" or not batches):
            batches += ({"input_ids": part} for part in micro_batches(batch["input_ids"], _SMALL_BATCH_TOKENS))
        else:
            batches.append(batch)
    return replace(inputs, batches=batches)


def streamed_like(written: Written[Skeleton], skeleton: Skeleton) -> Skeleton:
    """Returns the written model's skeleton, split into the same blocks as the float model's."""
    return replace(written.outline, blocks=skeleton.blocks, shares_embeddings=skeleton.shares_embeddings)


class _Trace(NamedTuple):
    """What a float block was given for the first batch, and what its layers and the whole block made of that."""

    call: Call
    layers: dict[str, Tensor]
    output: Tensor


class _FloatPass:
    """Runs the float model block by block, on the first batch and on those whose outputs are not in the cache."""

    def __init__(
        self, skeleton: Skeleton, weights: Weights, work: Workload, store: ActivationStore, cache: FloatCache
    ) -> None:
        self.stream = Stream.start(skeleton, weights, work.batches, store)
        self._work = work
        self._remaining = load_blocks(skeleton, weights, "Evaluating")
        self._missing: dict[int, FloatCache] = {}
        for index, batch in enumerate(work.batches[1:], 1):
            is_window = index < len(work.inputs.batches)
            entry = cache.narrowed(str(work.product_dtype), is_window, batch_identity(batch))
            if outputs := entry.get():
                self.stream.skip_the_blocks(index, outputs)
            else:
                self._missing[index] = entry

    def advance(self, compared: Collection[str]) -> _Trace:
        """Runs the next block, and traces those of its layers that are named in `compared`."""
        block = FastBlock(next(self._remaining), self._work.product_dtype)
        call = self.stream.call(0)
        layers: dict[str, Tensor] = {}
        modules = block.block.submodules()

        def keep(name: str, output: Any) -> None:
            layers.setdefault(name, _rows(output).clone())

        run = partial(self._work.run, block)
        with hooked(modules, modules.keys() & compared, after=keep):
            self.stream.keep_outputs(run, [0])
        self.stream.keep_outputs(run, self._missing)
        self.stream.move_on()
        return _Trace(call, layers, flat_output(self.stream.output(0)))

    def finish(self) -> None:
        """Ends the progress report, and caches the outputs."""
        next(self._remaining, None)
        for batch, entry in self._missing.items():
            if is_plain(outputs := self.stream.last_outputs(batch)):
                entry.put(outputs)


class _QuantizedPass:
    """Runs one quantized model block by block, and collects its layer and block errors."""

    def __init__(self, written: Written[Skeleton], skeleton: Skeleton, work: Workload, store: ActivationStore) -> None:
        twin = streamed_like(written, skeleton).runnable(skeleton.model.device, torch.float32)
        self.stream = Stream.start(twin, written.weights, work.batches, store)
        self._work = work
        self._remaining = load_blocks(twin, written.weights, "")
        self.layers: list[ErrorEntry] = []
        self.blocks: list[ErrorEntry] = []
        self.quantized = {layer.compared_module for layer, _ in written.packed.values()}

    def advance(self, expected: _Trace) -> None:
        """Runs the next block, and records its errors against the float one."""
        block = FastBlock(next(self._remaining), self._work.product_dtype)
        self.layers += self._layer_errors(block, expected)
        self.stream.keep_outputs(partial(self._work.run, block))
        self.stream.move_on()
        error = (flat_output(self.stream.output(0)) - expected.output).norm() / expected.output.norm()
        self.blocks.append(ErrorEntry(name=block.block.name, error=_finite(error)))

    def _layer_errors(self, block: FastBlock, expected: _Trace) -> list[ErrorEntry]:
        """Returns the relative error of each quantized layer's output, when the block gets the float model's input."""
        errors: dict[str, float | None] = {}

        def compare(name: str, output: Any) -> None:
            rows = expected.layers.get(name)
            if name not in errors and rows is not None and rows.shape == _rows(output).shape:
                errors[name] = _relative(rows - without_gains(rows, _rows(output)), rows)

        modules = block.block.submodules()
        with hooked(modules, modules.keys() & self.quantized, after=compare):
            self._work.run(block, 0, expected.call.copy())
        return [ErrorEntry(name=name, error=error) for name, error in errors.items()]


def evaluation_memory(sizes: Sizes) -> Memory:
    """Estimates the evaluation's peak memory: both models' activations, and one block or both heads."""
    traced = min(sizes.batch_tokens, max(sizes.window_tokens, _SMALL_BATCH_TOKENS))
    running = 16 * sizes.batch_tokens * sizes.widest + 4 * traced * sum(layer.rows for layer in sizes.layers)
    in_a_block = sizes.stored_block_bytes + 6 * sizes.block_weights + running + sizes.mixing_bytes
    return Memory(max(in_a_block, scoring_bytes(sizes)), 2 * sizes.stream_bytes)


def scoring_bytes(sizes: Sizes) -> int:
    return sizes.embedding_weights * (8 + sizes.stored_dtype.itemsize) + 6 * 4 * LOGITS_AT_ONCE


def _summary(scores: Scores, inputs: Inputs, run: _QuantizedPass) -> Evaluation:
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
        layers=run.layers,
        blocks=run.blocks,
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


def _rows(output: Any) -> Tensor:
    return torch.atleast_2d(first_output(output)).flatten(0, -2).float()


def _relative(error: Tensor, expected: Tensor) -> float | None:
    return _finite(error.norm() / expected.norm().clamp(min=SMALLEST_NORMAL))


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
