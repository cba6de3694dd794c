"""How far a written model is from its float source, in fp32, with one block of each in memory."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import InputError
from qtool.model.block import Block, Call, flat_output
from qtool.model.folds import without_gains
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream, micro_batches
from qtool.numeric.format import SMALLEST_NORMAL
from qtool.outputs.written import Written
from qtool.progress import tracked
from qtool.report import ErrorEntry, Evaluation
from qtool.storage.checkpoint import Checkpoint

LOGITS_AT_ONCE = 1 << 23


@torch.no_grad()
def evaluate(
    skeleton: Skeleton,
    weights: Weights,
    written: Written,
    windows: Tensor,
    device: torch.device,
    new_store: Callable[[], ActivationStore] = ActivationStore,
) -> Evaluation:
    batches = micro_batches(windows)
    exact = Stream.start(skeleton.runnable(device, torch.float32), weights, batches, new_store())
    assert isinstance(written.outline, Skeleton)
    twin = written.outline.runnable(device, torch.float32).with_blocks(skeleton.blocks)
    rounded = Stream.start(twin, written.weights, batches, new_store())
    quantized = {layer.name for layer, _ in written.packed.values()}
    layers, blocks = [], []
    for name in tracked("Evaluating", skeleton.blocks):
        exact_block, rounded_block = (stream.load_next().to(torch.float32) for stream in (exact, rounded))
        layers += _layer_errors(exact_block, rounded_block, exact.call(0), quantized)
        exact.advance(exact_block)
        rounded.advance(rounded_block)
        del exact_block, rounded_block  # before the next ones load
        expected, found = (flat_output(stream.output(0)) for stream in (exact, rounded))
        blocks.append(ErrorEntry(name=name, error=_finite((found - expected).norm() / expected.norm())))
    kl, agrees, float_loss, loss = _token_scores(exact, rounded, windows, skeleton.vocabulary)
    if not float_loss.isfinite().all():
        raise InputError("The float model's own outputs hold NaN or infinity on the evaluation text. Check the source.")
    # Tokens of one window depend on each other, so windows are the samples behind the standard error.
    samples = kl.mean(1) if len(kl) > 1 else kl[0]
    ordered = kl.flatten().sort().values
    return Evaluation(
        kl=_finite(kl.mean()),
        kl_stderr=_finite(samples.std() / math.sqrt(len(samples))) if len(samples) > 1 else None,
        kl_median=_finite(kl.median()),
        kl_p99=_finite(ordered[math.ceil(0.99 * len(ordered)) - 1]),
        top1=float(agrees.mean()),
        ppl=_finite(loss.mean().exp()),
        float_ppl=_finite(float_loss.mean().exp()),
        tokens=kl.numel(),
        layers=layers,
        blocks=blocks,
    )


def weight_errors(source: Checkpoint, written: Written) -> dict[str, float | None]:
    """For weights with no model to run: the relative error of each quantized tensor, by its name in the source."""
    errors = {}
    for name in tracked("Comparing", list(written.packed)):
        expected, found = source.read(name).float(), written.weights(written.packed[name][0].weight_key)
        errors[name] = _finite(found.sub_(expected).norm() / expected.norm().clamp(min=SMALLEST_NORMAL))
    return errors


def token_kl(p: Tensor, q: Tensor) -> Tensor:
    """From log-probabilities [tokens, vocabulary]; `q` is used up."""
    # A token that both models rule out has -inf on both sides, and adds nothing.
    return q.neg_().add_(p).masked_fill_(p.isneginf(), 0).mul_(p.exp()).sum(-1)


def _token_scores(exact: Stream, rounded: Stream, windows: Tensor, vocabulary: int) -> Tensor:
    """KL, top-1 agreement and both losses, each [windows, length - 1]."""
    at_once = max(1, LOGITS_AT_ONCE // vocabulary)
    targets = windows.roll(-1, 1).flatten().to(exact.device)
    chunks = range(sum(math.ceil(batch.numel() / at_once) for batch in micro_batches(windows)))
    scores, start = torch.empty(4, len(targets)), 0
    for _, *logits in zip(tracked("Scoring", chunks), exact.logits(at_once), rounded.logits(at_once), strict=True):
        p, q = (part.float().log_softmax(-1) for part in logits)
        target = targets[start : start + len(p), None]
        agrees = (p.max(-1).indices == q.max(-1).indices).float()
        losses = [-side.gather(1, target)[:, 0] for side in (p, q)]
        kl = token_kl(p, q)
        scores[:, start : start + len(p)] = torch.stack([kl, agrees, *losses])
        start += len(p)
    return scores.double().view(4, *windows.shape)[..., :-1]


def _layer_errors(exact: Block, rounded: Block, call: Call, quantized: Collection[str]) -> list[ErrorEntry]:
    """The relative error of each quantized layer's output, when both blocks get the float model's input."""
    expected: dict[str, Tensor] = {}
    errors: dict[str, float | None] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        expected.setdefault(name, output.flatten(0, -2).clone())

    def compare(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if name not in errors and name in expected and expected[name].shape == output.flatten(0, -2).shape:
            errors[name] = _finite(_relative_error(expected.pop(name), output.flatten(0, -2)))

    for block, hook in ((exact, keep), (rounded, compare)):
        with ExitStack() as hooks:
            for name, module in block.submodules().items():
                if name in quantized:
                    hooks.enter_context(module.register_forward_hook(partial(hook, name)))
            block.run(call)
    return [ErrorEntry(name=name, error=error) for name, error in errors.items()]


def _relative_error(expected: Tensor, found: Tensor) -> Tensor:
    return (expected - without_gains(expected, found)).norm() / expected.norm().clamp(min=SMALLEST_NORMAL)


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
