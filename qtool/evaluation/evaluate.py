"""How far a written model is from its float source, in fp32, with one block of each in memory."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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
from qtool.model.trace import first_output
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
    device: torch.device,
    new_store: Callable[[], ActivationStore] = ActivationStore,
) -> list[Evaluation]:
    """The float model runs once for all the `models`. `folder` is its own."""
    return_freed_memory()
    runnable = skeleton.runnable(device, torch.float32)
    float_stream = Stream.start(runnable, weights, inputs.batches, new_store())
    runs = [_Run(written, skeleton, inputs, device, new_store()) for written in models]
    for float_block in load_blocks(runnable, weights, "Evaluating"):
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
            scores = next_token_scores(float_stream, run.stream, inputs, skeleton.vocabulary)
        else:
            scores = output_scores(float_stream, run.stream, SentencePooling(folder))
        evaluations.append(_summary(scores, inputs, run.layers, run.blocks))
    return evaluations


def streamed_like(written: Written[Skeleton], skeleton: Skeleton) -> Skeleton:
    """The written model, in the same blocks as its float one."""
    return replace(written.outline, blocks=skeleton.blocks, shares_tables=skeleton.shares_tables)


class _Run:
    """One quantized model's way through the blocks, with the errors that it has shown so far."""

    def __init__(
        self,
        written: Written[Skeleton],
        skeleton: Skeleton,
        inputs: Inputs,
        device: torch.device,
        store: ActivationStore,
    ) -> None:
        twin = streamed_like(written, skeleton)
        self.stream = Stream.start(twin.runnable(device, torch.float32), written.weights, inputs.batches, store)
        self.layers: list[ErrorEntry] = []
        self.blocks: list[ErrorEntry] = []
        self._quantized = {layer.compared_module for layer, _ in written.packed.values()}

    def advance(self, float_block: Block, call: Call, expected: Tensor) -> None:
        """`call` is the float block's first, and `expected` what it gave."""
        block = self.stream.load_next().to(torch.float32)
        self.layers += _layer_errors(float_block, block, call, self._quantized)
        self.stream.advance(block)
        found = flat_output(self.stream.output(0))
        self.blocks.append(ErrorEntry(name=block.name, error=_finite((found - expected).norm() / expected.norm())))


def evaluation_memory(sizes: Sizes) -> Memory:
    """Two streams, with a block of each model and its layers' outputs, or else with both heads and some logits."""
    running = 4 * sizes.batch_tokens * (4 * sizes.widest + sum(layer.rows for layer in sizes.layers))
    in_a_block = sizes.stored_block_bytes + 8 * sizes.block_weights + running + sizes.mixing_bytes
    return Memory(max(in_a_block, scoring_bytes(sizes)), 2 * sizes.stream_bytes)


def scoring_bytes(sizes: Sizes) -> int:
    return sizes.table_weights * (8 + sizes.stored_dtype.itemsize) + 6 * 4 * LOGITS_AT_ONCE


def _summary(scores: Scores, inputs: Inputs, layers: list[ErrorEntry], blocks: list[ErrorEntry]) -> Evaluation:
    kl = torch.cat(scores.kl)
    # Tokens of one window depend on each other, so windows are the samples behind the standard error.
    samples = torch.stack([each.mean() for each in scores.kl]) if len(scores.kl) > 1 else kl
    float_ppl, ppl = (_finite(loss.mean().exp()) for loss in scores.losses) if scores.losses else (None, None)
    return Evaluation(
        measure=scores.measure,
        kl=_finite(kl.mean()),
        kl_stderr=_stderr(samples),
        kl_median=_finite(kl.median()),
        kl_p99=_percentile_99(kl),
        top1=float(scores.agrees.double().mean()),
        ppl=ppl,
        float_ppl=float_ppl,
        cosine=None if scores.cosines is None else _finite(scores.cosines.mean()),
        neighbour_overlap=scores.neighbour_overlap,
        tokens=len(kl),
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
        found[name] = Domain(
            kl=_finite(kl.mean()),
            kl_stderr=_stderr(passages),
            kl_p99=_percentile_99(kl),
            top1=float(torch.cat([agrees[index] for index in own]).double().mean()),
            tokens=len(kl),
        )
    return found


def _stderr(samples: Tensor) -> float | None:
    return _finite(samples.std() / math.sqrt(len(samples))) if len(samples) > 1 else None


def _percentile_99(kl: Tensor) -> float | None:
    return _finite(kl.sort().values[math.ceil(0.99 * len(kl)) - 1])


def weight_errors(source: Checkpoint, written: Written) -> dict[str, float | None]:
    """For weights with no model to run: the relative error of each quantized tensor, by its name in the source."""
    errors = {}
    for name in tracked("Comparing", list(written.packed)):
        expected = source.read(name).float()
        found = written.weights(written.packed[name][0].weight_key)
        errors[name] = _finite(found.sub_(expected).norm() / expected.norm().clamp(min=SMALLEST_NORMAL))
    return errors


def _layer_errors(
    float_block: Block, quantized_block: Block, call: Call, quantized: Collection[str]
) -> list[ErrorEntry]:
    """The relative error of each quantized layer's output, when both blocks get the float model's input."""
    expected: dict[str, Tensor] = {}
    errors: dict[str, float | None] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        expected.setdefault(name, _rows(output).clone())

    def compare(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if name not in errors and name in expected and expected[name].shape == _rows(output).shape:
            errors[name] = _finite(_relative_error(expected.pop(name), _rows(output)))

    for block, hook in ((float_block, keep), (quantized_block, compare)):
        with ExitStack() as hooks:
            for name, module in block.submodules().items():
                if name in quantized:
                    hooks.enter_context(module.register_forward_hook(partial(hook, name)))
            block.run(call)
    return [ErrorEntry(name=name, error=error) for name, error in errors.items()]


def _rows(output: Any) -> Tensor:
    return torch.atleast_2d(first_output(output)).flatten(0, -2)


def _relative_error(expected: Tensor, found: Tensor) -> Tensor:
    return (expected - without_gains(expected, found)).norm() / expected.norm().clamp(min=SMALLEST_NORMAL)


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
