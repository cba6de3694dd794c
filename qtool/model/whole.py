"""A whole model in memory, for what cannot be done a block at a time: generating, and tasks."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from qtool.common.devices import return_freed_memory
from qtool.model.architecture import empty_twin, mark_absent
from qtool.model.block import cast_floats
from qtool.model.outline import Weights
from qtool.model.serving import serve
from qtool.model.skeleton import Skeleton


def whole_bytes(skeleton: Skeleton) -> int:
    once_each = {skeleton.stored[key]: shape for key, shape in skeleton.shapes.items()}
    return 4 * sum(map(math.prod, once_each.values()))


def whole_model(
    skeleton: Skeleton, weights: Weights, folder: Path, device: torch.device, dtype: torch.dtype = torch.float32
) -> Any:
    """`folder` has its generation config, if it has one."""
    return_freed_memory()
    model = empty_twin(skeleton.model, dtype)
    held: dict[str, torch.Tensor] = {}  # by stored name, which keeps tied tensors tied
    for key, name in skeleton.stored.items():
        if name not in held:
            tensor = cast_floats(weights(key), dtype).to(device)
            held[name] = nn.Parameter(tensor, requires_grad=False) if key in skeleton.shapes else tensor
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, held[name])
    mark_absent(model, dtype, device)
    serve(model, skeleton.serving)
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.to(device)
