"""Multiplies a few tokens by a packed GGUF or MLX matrix on a CPU, without dequantizing it."""

import torch
from torch import Tensor

from qtool.numeric.blocks import Blocks
from qtool.numeric.kernels import fusing
from qtool.numeric.packed import Packed

_MAX_TOKENS = 8  # with more, one dequantization serves them all faster
_MIN_WEIGHTS = 1 << 17


def fits_block_kernel(input: Tensor, packed: Packed) -> bool:
    is_short = 0 < input.numel() <= _MAX_TOKENS * packed.columns
    is_plain = input.is_cpu and input.dtype != torch.float64 and not (input.requires_grad and torch.is_grad_enabled())
    return isinstance(packed.format, Blocks) and is_short and is_plain and packed.rows * packed.columns >= _MIN_WEIGHTS


def block_product(input: Tensor, packed: Packed) -> Tensor:
    format = packed.format
    tokens = input.detach().reshape(-1, packed.columns).float()
    scales, offsets = format.scales_and_offsets(packed.parts, packed.rows)
    words_in_a_group = (0,) * (format.group_width(packed.columns) // 8)
    matrix = packed.parts["codes"], (0,) * format.code_bits, format.sorted_levels, scales, words_in_a_group
    output = tokens.new_empty(len(tokens), packed.rows)
    fusing.fused("multiply_levels", output, *matrix, tokens.unflatten(1, (-1, 8)).mT, module="packed_on_cpu")
    output += format.grouped(tokens).sum(-1) @ offsets.T
    return output.view(*input.shape[:-1], packed.rows).to(input.dtype)
