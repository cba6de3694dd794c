"""Checks that a model gives the same output block by block as in one forward pass.

Every block's code runs, on stand-ins for its matrices. The real ones are read only if that shows a fault.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from qtool.common.errors import InputError, QtoolError, first_line, machine_faults
from qtool.model.block import flat_output
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.stand_in import with_stand_ins
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import PROBE_TOKENS, Batch, Stream, first_sample
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

_MASKED = 1e30  # logits beyond this are a model's way to rule a token out


def streamable(skeleton: Skeleton, weights: Weights, probe: Batch, device: torch.device) -> Skeleton:
    """Returns `skeleton` if it streams correctly, or else a form of it that holds more in memory and does."""
    with suppress(Exception):  # the real weights, below, give the cause
        runnable = skeleton.runnable(device, torch.float32)
        if _streams_faithfully(runnable, with_stand_ins(runnable, weights), probe):
            return skeleton
    whole = skeleton.as_one_block()
    candidates = [skeleton, whole, *(replace(each, shares_embeddings=True) for each in (skeleton, whole))]
    cause = "gives NaN, or different outputs for the same input"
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
    way_out = "Check the source, or use a data-free --method with --no-eval."
    raise InputError(f"The float model {cause}. {way_out}") from failure


def runs_in(dtype: torch.dtype, skeleton: Skeleton, weights: Weights, batch: Batch, device: torch.device) -> bool:
    """True if the model runs in `dtype` without an error or NaN. Some fail where they mix a narrow dtype with fp32."""
    runnable = skeleton.runnable(device, dtype)
    if _runs(runnable, with_stand_ins(runnable, weights), batch):
        return True
    return _runs(skeleton.runnable(device, dtype), weights, batch)


def _runs(runnable: Skeleton, weights: Weights, batch: Batch) -> bool:
    try:
        with machine_faults():
            stream = Stream.start(runnable, weights, [first_sample(batch)], ActivationStore())
            stream.run_to_the_end("Checking the blocks")
    except RuntimeError:
        return False
    return not flat_output(stream.output(0)).isnan().any()


def has_plain_outputs(skeleton: Skeleton, weights: Weights, probe: Batch, device: torch.device) -> bool:
    """True if the outputs of the model's blocks can be read back from disk."""
    runnable = skeleton.runnable(device, torch.float32)
    weights = with_stand_ins(runnable, weights)
    stream = Stream.start(runnable, weights, [probe], ActivationStore())
    stream.advance(next(load_blocks(runnable, weights, "", skeleton.blocks[:1])))
    return stream.can_be_saved


def _streams_faithfully(skeleton: Skeleton, weights: Weights, probe: Batch) -> bool:
    stream = Stream.start(skeleton, weights, [probe], ActivationStore())
    expected = stream.unstreamed_output(probe)
    stream.run_to_the_end("Checking the blocks")
    if skeleton.loads_embeddings_apart:
        return _agree(torch.cat(list(stream.logits(PROBE_TOKENS - 1))), expected.logits.flatten(0, 1))
    return _agree(flat_output(stream.final_output(0)), flat_output(expected))


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = (side.masked_fill(side < -_MASKED, 0) for side in (found, expected))
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-4 * expected.norm())
