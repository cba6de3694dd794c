"""How far a written model is from its float source, in fp32, with one block of each in memory."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qtool.devices import return_freed_memory
from qtool.differences import kl_histogram, worst_passages
from qtool.inputs.batches import Inputs
from qtool.model.block import Block, Call, flat_output
from qtool.model.folds import without_gains
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream
from qtool.model.trace import first_output
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.outputs.written import Written
from qtool.progress import tracked
from qtool.report import ErrorEntry, Evaluation
from qtool.scores import Scores, next_token_scores, output_scores
from qtool.storage.checkpoint import Checkpoint, read_json


@torch.no_grad()
def evaluate(
    skeleton: Skeleton,
    weights: Weights,
    written: Written,
    inputs: Inputs,
    device: torch.device,
    new_store: Callable[[], ActivationStore] = ActivationStore,
) -> Evaluation:
    return_freed_memory()
    exact = Stream.start(skeleton.runnable(device, torch.float32), weights, inputs.batches, new_store())
    assert isinstance(written.outline, Skeleton)
    twin = replace(written.outline, blocks=skeleton.blocks, shares_tables=skeleton.shares_tables)
    rounded = Stream.start(twin.runnable(device, torch.float32), written.weights, inputs.batches, new_store())
    # The two models may send an expert different tokens, so experts are compared a bank at a time.
    quantized = {layer.bank if layer.expert else layer.name for layer, _ in written.packed.values()}
    layers, blocks = [], []
    for name in tracked("Evaluating", skeleton.blocks):
        exact_block, rounded_block = (stream.load_next().to(torch.float32) for stream in (exact, rounded))
        layers += _layer_errors(exact_block, rounded_block, exact.call(0), quantized)
        exact.advance(exact_block)
        rounded.advance(rounded_block)
        del exact_block, rounded_block  # before the next ones load
        expected, found = (flat_output(stream.output(0)) for stream in (exact, rounded))
        blocks.append(ErrorEntry(name=name, error=_finite((found - expected).norm() / expected.norm())))
    return_freed_memory()
    if skeleton.continues_text:
        scores = next_token_scores(exact, rounded, inputs.ids, skeleton.vocabulary)
    else:
        scores = output_scores(exact, rounded, _pooling(written.checkpoint.folder))
    return _summary(scores, inputs, layers, blocks)


def _summary(scores: Scores, inputs: Inputs, layers: list[ErrorEntry], blocks: list[ErrorEntry]) -> Evaluation:
    kl = torch.cat(scores.kl)
    # Tokens of one window depend on each other, so windows are the samples behind the standard error.
    samples = torch.stack([each.mean() for each in scores.kl]) if len(scores.kl) > 1 else kl
    float_ppl, ppl = (_finite(loss.mean().exp()) for loss in scores.losses) if scores.losses else (None, None)
    return Evaluation(
        measure=scores.measure,
        kl=_finite(kl.mean()),
        kl_stderr=_finite(samples.std() / math.sqrt(len(samples))) if len(samples) > 1 else None,
        kl_median=_finite(kl.median()),
        kl_p99=_finite(kl.sort().values[math.ceil(0.99 * len(kl)) - 1]),
        top1=float(scores.agrees.double().mean()),
        ppl=ppl,
        float_ppl=float_ppl,
        cosine=None if scores.cosines is None else _finite(scores.cosines.mean()),
        tokens=len(kl),
        layers=layers,
        blocks=blocks,
        kl_histogram=kl_histogram(kl),
        passages=worst_passages(scores, inputs),
    )


def _pooling(folder: Path) -> str:
    """As a sentence-transformers folder states it; otherwise the mean."""
    stated = next((read_json(path) for path in sorted(folder.glob("*_Pooling/config.json"))), {})
    modes = {"cls": "first", "cls_token": "first", "lasttoken": "last"}
    chosen = (
        mode for key, mode in modes.items() if stated.get(f"pooling_mode_{key}") or stated.get("pooling_mode") == key
    )
    return next(chosen, "mean")


def weight_errors(source: Checkpoint, written: Written) -> dict[str, float | None]:
    """For weights with no model to run: the relative error of each quantized tensor, by its name in the source."""
    errors = {}
    for name in tracked("Comparing", list(written.packed)):
        expected, found = source.read(name).float(), written.weights(written.packed[name][0].weight_key)
        errors[name] = _finite(found.sub_(expected).norm() / expected.norm().clamp(min=SMALLEST_NORMAL))
    return errors


def _layer_errors(exact: Block, rounded: Block, call: Call, quantized: Collection[str]) -> list[ErrorEntry]:
    """The relative error of each quantized layer's output, when both blocks get the float model's input."""
    expected: dict[str, Tensor] = {}
    errors: dict[str, float | None] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        expected.setdefault(name, _rows(output).clone())

    def compare(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if name not in errors and name in expected and expected[name].shape == _rows(output).shape:
            errors[name] = _finite(_relative_error(expected.pop(name), _rows(output)))

    for block, hook in ((exact, keep), (rounded, compare)):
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
