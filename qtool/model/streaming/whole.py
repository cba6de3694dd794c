"""Builds a whole model in memory, for what cannot be done a block at a time: generation, and lm-eval tasks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from qtool.common.devices import calibration_dtype, device_bytes, return_freed_memory
from qtool.model.block import cast_floats
from qtool.model.serving import serve
from qtool.model.streaming.stream import loading_as_they_run
from qtool.model.structure.architecture import empty_twin, mark_absent
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton


def whole_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype for generation and tasks: fp32, or on CUDA the calibration dtype, as bf16 halves the memory."""
    return calibration_dtype(device) if device.type == "cuda" else torch.float32


def whole_bytes(skeleton: Skeleton, dtype: torch.dtype) -> int:
    once_each = {skeleton.stored[key]: shape for key, shape in skeleton.shapes.items()}
    return dtype.itemsize * sum(map(math.prod, once_each.values()))


@contextmanager
def model_for_generating(
    skeleton: Skeleton, weights: Weights, folder: Path, device: torch.device, dtype: torch.dtype
) -> Iterator[Any]:
    """Yields a model that can generate: whole on a GPU with room for it, or else reloading blocks for each token."""
    if whole_bytes(skeleton, dtype) < (device_bytes(device) or 0) / 2:
        yield whole_model(skeleton, weights, folder, device, dtype)
        return
    outside = skeleton.holding({skeleton.stored[key] for key in skeleton.outer_keys})
    model = whole_model(outside, weights, folder, device, dtype)
    with loading_as_they_run(replace(skeleton, model=model), skeleton.blocks, weights):
        yield model


def whole_model(
    skeleton: Skeleton, weights: Weights, folder: Path, device: torch.device, dtype: torch.dtype = torch.float32
) -> Any:
    """Loads a whole model onto a device. `folder` has its generation config, if it has one."""
    return_freed_memory()
    model = filled_twin(skeleton, lambda key: cast_floats(weights(key), dtype).to(device), folder, dtype)
    mark_absent(model, dtype, device)
    serve(model, skeleton.serving)
    return model.to(device)


def filled_twin(skeleton: Skeleton, weights: Weights, folder: Path, dtype: torch.dtype) -> Any:
    """Builds a model that holds the skeleton's tensors, with the generation config in `folder` if there is one."""
    model = empty_twin(skeleton.model, dtype)
    held: dict[str, torch.Tensor] = {}  # by stored name, which keeps tied tensors tied
    for key, name in skeleton.stored.items():
        if name not in held:
            held[name] = nn.Parameter(weights(key), requires_grad=False) if key in skeleton.shapes else weights(key)
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, held[name])
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model
