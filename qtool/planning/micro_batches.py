"""Sizes the calibration's micro-batches by the device's free memory."""

from dataclasses import replace

import torch

from qtool.planning.data import Data
from qtool.planning.manifest import Manifest
from qtool.planning.memory import Footprint, footprint, usable_bytes
from qtool.schema.recipe import Recipe

_LARGER_SIZES = (8192, 4096)
_FEWEST_BATCHES = 8
"""For each process. Streaming PCA takes one step for each micro-batch, and some stages run only a few of them."""


def with_largest_micro_batch(
    manifests: list[Manifest], recipe: Recipe, data: Data, device: torch.device, compute: torch.dtype, processes: int
) -> Footprint:
    """Returns a run's footprint with the largest micro-batch that has room. Only CUDA gets more than the default."""
    usual = footprint(manifests, recipe, data, device, compute)
    if not (data.calibration and manifests[0].model.outline.continues_text and (room := usable_bytes(device))):
        return usual
    for tokens in _LARGER_SIZES:
        inputs = data.calibration.in_batches_of(tokens)
        if _FEWEST_BATCHES * processes <= len(inputs.batches) < len(data.calibration.batches):
            larger = replace(data, calibration=inputs)
            found = footprint(manifests, recipe, larger, device, compute)
            # Activations on the device save more time than a larger micro-batch does.
            if found.working_bytes < room and found.stays_on_device == usual.stays_on_device:
                return replace(found, micro_batch_tokens=tokens)
    return usual
