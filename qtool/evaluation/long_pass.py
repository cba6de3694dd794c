"""Estimates the memory that one long sequence takes in one block of an evaluation."""

from dataclasses import replace

import torch

from qtool.common.devices import device_bytes, machine_bytes
from qtool.evaluation.products import QUERIES_AT_ONCE
from qtool.model.structure.decoder_settings import int_setting
from qtool.model.structure.running_shape import running_shape
from qtool.model.structure.sizes import Sizes
from qtool.model.structure.skeleton import Skeleton

_SHARE_OF_MEMORY = 0.6
_COPIES_OF_THE_HIDDEN_STATE = 12
_COPIES_OF_THE_WIDEST_OUTPUT = 4
_BYTES_OF_A_BOOLEAN_MASK = 3  # with the temporaries from which transformers builds it
_SHORTEST = 512


def long_pass_bytes(skeleton: Skeleton, tokens: int, device: torch.device) -> int:
    config = skeleton.model.config.get_text_config()
    sizes = Sizes.of(skeleton, torch.bfloat16)
    widths = max(_COPIES_OF_THE_HIDDEN_STATE * sizes.hidden_size, _COPIES_OF_THE_WIDEST_OUTPUT * sizes.widest)
    if config._attn_implementation == "eager":
        mixing = replace(sizes, window_tokens=tokens, batch_tokens=tokens).mixing_bytes
    else:
        has_mask = any(layer.window for layer in running_shape(skeleton).attention)
        # An accelerator may hold the scores of every head, and a CPU holds only the mask.
        scores = 1 if device.type == "cpu" else 3 * int_setting(config, "num_attention_heads")
        mixing = tokens * (has_mask * _BYTES_OF_A_BOOLEAN_MASK * tokens + 4 * scores * QUERIES_AT_ONCE)
        mixing += 4 * tokens * sizes.state_width
    return sizes.stored_block_bytes + 6 * sizes.block_weights + 4 * tokens * widths + mixing


def longest_that_fits(skeleton: Skeleton, tokens: int, device: torch.device) -> int:
    """Halves a sequence length until one block can run it in this machine's memory."""
    available = _SHARE_OF_MEMORY * (device_bytes(device) or machine_bytes())
    while tokens > _SHORTEST and long_pass_bytes(skeleton, tokens, device) > available:
        tokens //= 2
    return tokens
