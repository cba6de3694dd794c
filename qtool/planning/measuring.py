"""Which calibration windows the measuring passes use, and the time and memory that they take."""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.inputs.batches import Inputs
from qtool.methods.fisher.gradients import guided_length
from qtool.model.structure.sizes import Sizes
from qtool.numeric.sampling import evenly
from qtool.planning.data import Data
from qtool.schema.recipe import Recipe

_GRADIENT_WINDOWS = 8
"""Windows in the backward pass of a size budget whose recipe asks for no gradients itself."""
_HESSIAN_WINDOWS = 16


def gradient_windows(recipe: Recipe, data: Data, inputs: Inputs) -> Tensor:
    """Returns the token ids for the backward pass, taken from `inputs`. There are none if nothing needs gradients."""
    count = recipe.guide_windows if recipe.is_guided else _GRADIENT_WINDOWS * bool(data.sensitivity_data)
    if not count:
        return torch.zeros(0, 1, dtype=torch.long)
    return torch.stack(evenly(inputs.ids.unbind(), count))[:, : guided_length(count, *inputs.ids.shape)]


def hessian_windows(inputs: Inputs) -> Tensor:
    """Returns the token ids from which a budget learns what GPTQ will gain. They are counted from the last window."""
    return torch.stack(evenly(inputs.ids.flip(0).unbind(), _HESSIAN_WINDOWS))


def hessian_pass_bytes(inputs: Inputs, sizes: Sizes) -> int:
    running = replace(sizes, total_tokens=hessian_windows(inputs).numel())
    block = sizes.stored_block_bytes + 8 * sizes.block_weights  # tracing runs it in fp32
    return block + running.running_bytes + running.stream_bytes
