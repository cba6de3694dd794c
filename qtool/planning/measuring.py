"""Chooses the calibration windows of the measuring passes, and estimates their memory."""

import torch
from torch import Tensor

from qtool.inputs.batches import Inputs
from qtool.model.structure.sizes import Sizes
from qtool.numeric.sampling import evenly
from qtool.planning.data import Data
from qtool.schema.recipe import Recipe

_GRADIENT_WINDOWS = 8
"""Windows in the backward pass of a size budget whose recipe asks for no gradients itself."""
_SAMPLED_WINDOW_TOKENS = 512
_HESSIAN_WINDOWS = 16
_BLOCK_OVER_EXPERT_SKETCHES = 2  # each expert has two sketches in fp32, and tokens that wait for them


def gradient_windows(recipe: Recipe, data: Data, inputs: Inputs) -> Tensor:
    """Returns the token ids for the backward pass, taken from `inputs`. There are none if nothing needs gradients."""
    count = recipe.guide_windows if recipe.uses_fisher else _GRADIENT_WINDOWS * bool(data.sensitivity_data)
    if not count:
        return torch.zeros(0, 1, dtype=torch.long)
    windows = torch.stack(evenly(inputs.ids.unbind(), count))
    # A pass over every window keeps each one whole, so that it can weigh every token.
    return windows if count >= len(inputs.ids) else windows[:, :_SAMPLED_WINDOW_TOKENS]


def hessian_windows(inputs: Inputs) -> Tensor:
    """Returns the token ids from which a budget learns what GPTQ will gain. They are counted from the last window."""
    return torch.stack(evenly(inputs.ids.flip(0).unbind(), _HESSIAN_WINDOWS))


def hessian_pass_bytes(sizes: Sizes) -> int:
    """Returns the working memory of the pass that sketches the Hessians."""
    cast = sizes.compute_dtype.itemsize * sizes.block_weights * (sizes.compute_dtype != sizes.stored_dtype)
    sketches = sizes.stored_block_bytes // _BLOCK_OVER_EXPERT_SKETCHES * any(layer.expert for layer in sizes.layers)
    return sizes.stored_block_bytes + cast + sketches + sizes.running_bytes
