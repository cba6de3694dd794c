"""The test that every stream rests on: block by block, the model gives what it gives in one pass."""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.common.errors import InputError, QtoolError, first_line, machine_faults
from qtool.model.block import flat_output
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import PROBE_TOKENS, Batch, Stream, first_sample
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

_MASKED = 1e30
"""Logits beyond this are a model's way to rule a token out."""


def streamable(skeleton: Skeleton, weights: Weights, probe: Batch, device: torch.device) -> Skeleton:
    """`skeleton` if it passes, or else a form of it that holds more in memory and does."""
    whole = skeleton.as_one_block()
    candidates = [skeleton, whole, *(replace(each, shares_tables=True) for each in (skeleton, whole))]
    cause = "gives NaN, or another result each time"
    failure = None
    for candidate in candidates[: 4 if skeleton.continues_text else 2]:
        try:
            with machine_faults():
                if _streams_faithfully(candidate.runnable(device, torch.float32), weights, probe):
                    return candidate
        except QtoolError:
            raise
        except Exception as error:  # model code that relies on what a bypassed part would have done
            cause = f"does not run on {', '.join(probe)} alone ({first_line(error)})"
            failure = error
    raise InputError(
        f"The float model {cause}. Check the source, or use a data-free --method with --no-eval."
    ) from failure


def runs_in(dtype: torch.dtype, skeleton: Skeleton, weights: Weights, batch: Batch, device: torch.device) -> bool:
    """Some models mix a narrow dtype with fp32 in ways that fail."""
    try:
        with machine_faults():
            stream = Stream.start(skeleton.runnable(device, dtype), weights, [first_sample(batch)], ActivationStore())
            stream.run_to_the_end("Checking the blocks")
    except RuntimeError:
        return False
    return not flat_output(stream.output(0)).isnan().any()


def has_plain_outputs(skeleton: Skeleton, weights: Weights, probe: Batch, device: torch.device) -> bool:
    """Whether what its blocks return can be read back from a disk."""
    stream = Stream.start(skeleton.runnable(device, torch.float32), weights, [probe], ActivationStore())
    stream.advance(stream.load_next())
    return stream.can_be_saved


def _streams_faithfully(skeleton: Skeleton, weights: Weights, probe: Batch) -> bool:
    stream = Stream.start(skeleton, weights, [probe], ActivationStore())
    ordinary = stream.ordinary_output(probe)
    stream.run_to_the_end("Checking the blocks")
    if skeleton.loads_tables_apart:
        return _agree(torch.cat(list(stream.logits(PROBE_TOKENS - 1))), ordinary.logits.flatten(0, 1))
    return _agree(flat_output(stream.final_output(0)), flat_output(ordinary))


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = (side.masked_fill(side < -_MASKED, 0) for side in (found, expected))
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-4 * expected.norm())
