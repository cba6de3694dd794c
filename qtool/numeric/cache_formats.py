"""The quantized KV cache types of llama.cpp and mlx-lm: their sizes, and the rounding that they apply."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qtool.numeric.format import SMALLEST_NORMAL

_GGML_BLOCK = 32
_LEAST_ROTATION = 64


@dataclass(frozen=True)
class CacheFormat(ABC):
    bits: int

    loader: ClassVar[str]
    group_size: ClassVar[int]
    """The number of values that share a scale. It must divide the head size."""
    scales_in_a_group: ClassVar[int]

    @property
    def name(self) -> str:
        """The value of `--kv-cache`. MLX's types go by the names of llama.cpp's."""
        return f"q{self.bits}_0"

    def bytes_per_value(self, scale_bytes: int) -> float:
        return self.bits / 8 + self.scales_in_a_group * scale_bytes / self.group_size

    @abstractmethod
    def rounded(self, heads: Tensor, *, are_keys: bool) -> Tensor:
        """Returns fp32 keys or values [..., head size] as they are read back from the cache."""


class GgmlCache(CacheFormat):
    """Rounds to Q8_0 or Q4_0 blocks, after the Hadamard rotation that llama.cpp applies where 64 divides a head."""

    loader = "llama.cpp"
    group_size = _GGML_BLOCK
    scales_in_a_group = 1

    def rounded(self, heads: Tensor, *, are_keys: bool) -> Tensor:
        width = heads.shape[-1]
        if width % _LEAST_ROTATION:
            return self._in_blocks(heads)
        largest_power_of_two = width & -width
        rotation = _hadamard(largest_power_of_two if are_keys else _LEAST_ROTATION, heads.device)
        rotated = heads.unflatten(-1, (-1, len(rotation))) @ rotation
        return (self._in_blocks(rotated) @ rotation).flatten(-2)

    def _in_blocks(self, values: Tensor) -> Tensor:
        blocks = values.unflatten(-1, (-1, _GGML_BLOCK))
        extremes = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        highest = 2 ** (self.bits - 1) - 1
        # Q4_0 puts a block's extreme on its one unpaired level, which is -8.
        steps = extremes.abs() / highest if self.bits == 8 else extremes / -(highest + 1)
        codes = (blocks / steps).nan_to_num_(0).round_().clamp_(max=highest)
        return codes.mul_(steps.half()).flatten(-2)


class MlxCache(CacheFormat):
    """Rounds to MLX's affine groups, whose step is adjusted so that zero and the largest value are both levels."""

    loader = "mlx"
    group_size = 64
    scales_in_a_group = 2

    def rounded(self, heads: Tensor, *, are_keys: bool) -> Tensor:
        groups = heads.unflatten(-1, (-1, self.group_size))
        lowest, highest = groups.aminmax(dim=-1, keepdim=True)
        last_code = 2**self.bits - 1
        starts_low = lowest.abs() > highest.abs()
        start = lowest.where(starts_low, highest)
        steps = ((highest - lowest) / last_code).clamp_(min=SMALLEST_NORMAL)
        steps = steps.where(starts_low, -steps)
        steps_from_zero = (start / steps).round_()
        steps = (start / steps_from_zero).where(steps_from_zero != 0, steps)
        codes = ((groups - start) / steps).round_().clamp_(0, last_code)
        return codes.mul_(steps).add_(start).flatten(-2)


def _hadamard(size: int, device: torch.device) -> Tensor:
    """Returns Sylvester's orthonormal Hadamard matrix, which is its own inverse."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / size**0.5


GGML_CACHES = (GgmlCache(8), GgmlCache(4))
MLX_CACHES = (MlxCache(8), MlxCache(4))
CACHE_FORMATS: tuple[CacheFormat, ...] = (*GGML_CACHES, *MLX_CACHES)
