"""How much of its text a size budget measures on, and the time and memory that this takes."""

from dataclasses import replace

from qtool.evaluation.error_prices import EXPERTS_WITH_HESSIANS, TOKENS_AT_ONCE
from qtool.inputs.batches import Inputs
from qtool.model.streaming.stream import LOGITS_AT_ONCE
from qtool.model.structure.sizes import Sizes

WINDOW_LENGTH = 128
GRADIENT_WINDOWS = 8
TRIAL_WINDOWS = 4
HESSIAN_WINDOWS = 16
"""These are whole windows of the calibration."""


def survey_tokens(sensitivity_data: Inputs, *, compensates: bool) -> int:
    """The time, as tokens of one forward pass through the model."""
    return 3 * (GRADIENT_WINDOWS + TRIAL_WINDOWS) * WINDOW_LENGTH + 2 * _hessian_tokens(sensitivity_data) * compensates


def survey_bytes(sensitivity_data: Inputs, sizes: Sizes, vocabulary: int, *, compensates: bool) -> int:
    """It runs in fp32, whatever the device."""
    widened = sizes.stored_dtype.itemsize + 4
    at_a_table = widened * sizes.table_weights + 4 * (TRIAL_WINDOWS * WINDOW_LENGTH * vocabulary + 6 * LOGITS_AT_ONCE)
    in_a_block = 2 * replace(sizes, window_tokens=WINDOW_LENGTH, batch_tokens=TOKENS_AT_ONCE).graph_bytes
    if compensates:
        hessians = 4 * sum(layer.columns**2 * (EXPERTS_WITH_HESSIANS if layer.expert else 1) for layer in sizes.layers)
        batch_tokens = max(TOKENS_AT_ONCE, sensitivity_data.length)
        whole = replace(
            sizes,
            window_tokens=sensitivity_data.length,
            batch_tokens=batch_tokens,
            total_tokens=_hessian_tokens(sensitivity_data),
        )
        in_a_block = max(in_a_block, hessians + whole.running_bytes + whole.stream_bytes)
    return max(at_a_table, widened * sizes.block_weights + in_a_block)


def _hessian_tokens(sensitivity_data: Inputs) -> int:
    return min(len(sensitivity_data.ids), HESSIAN_WINDOWS) * sensitivity_data.length
