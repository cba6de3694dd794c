"""Estimates the KV cache and buffers that each loader needs for one sequence, and gives its flags for that."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from qtool.model.structure.running_shape import RunningShape

_FP16 = 2
_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    value_bytes: int = _FP16
    """The bytes that one value takes in the KV cache."""
    longest_context: int | None = None
    """The context length past which the loader's output differs from that of transformers, if there is one."""

    name: ClassVar[str]
    """The loader's key in a report's `runs_on`."""
    context_flags: ClassVar[str] = ""
    experts_on_the_cpu: ClassVar[str | None] = None
    """The loader's flag that keeps MoE experts on the CPU and the rest on the GPU."""

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        return self.value_bytes * self._cached_values(shape, context) + _FP32 * shape.recurrent_values

    @abstractmethod
    def _cached_values(self, shape: RunningShape, context: int) -> int: ...

    @abstractmethod
    def overhead_bytes(self, shape: RunningShape, context: int) -> int: ...


@dataclass(frozen=True)
class LlamaCpp(Runner):
    """Estimates llama.cpp's memory with its defaults: an fp16 KV cache, flash attention, and batches of 512."""

    cuts_at_windows: bool
    keeps_latents: bool

    name = "llama.cpp"
    context_flags = "-c {context} -np 1"
    experts_on_the_cpu = "--cpu-moe"
    _BATCH = 512
    _PADDING = 256

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        windows = (each.window for each in shape.attention if each.window and self.cuts_at_windows)
        beyond = next((_padded(window + self._BATCH, self._PADDING) - window for window in windows), None)
        return shape.cached_values(_padded(context, self._PADDING), beyond, keeps_latents=self.keeps_latents)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """Returns the compute buffer's size. It holds a block's activations and mask, and then the logits."""
        context = _padded(context, self._PADDING)
        mask = (_FP16 + _FP32) * context if shape.attention else 0  # it is held in both dtypes
        in_a_block = mask + _FP32 * (shape.widest_step + 3 * shape.beside_every_block)
        # The fp32 mask may leave a gap that the logits are too large for.
        at_the_head = _FP32 * (shape.vocabulary + (context if shape.attention and context < shape.vocabulary else 0))
        alive_throughout = _FP32 * 7 * shape.hidden
        return min(self._BATCH, context) * (max(in_a_block, at_the_head) + alive_throughout) + _FP32 * shape.vocabulary


class MlxLm(Runner):
    name = "mlx"
    context_flags = "--max-kv-size {context}"
    _BATCH = 2048
    _PADDING = 256

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        return shape.cached_values(_padded(context, self._PADDING), self._BATCH, keeps_latents=True)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """Returns the bytes of one batch's activations and logits, and of the copy made as a layer's KV cache grows."""
        growing = context * max((each.width for each in shape.attention), default=0)
        return self.value_bytes * (min(self._BATCH, context) * _activations(shape) + growing) + _FP32 * shape.vocabulary


class Vllm(Runner):
    name = "vllm"
    context_flags = "--max-model-len {context} --max-num-seqs 1 --max-num-batched-tokens 2048"
    _BATCH = 2048
    _PAGE = 64
    _KERNELS_AND_GRAPHS = 1 << 29
    """An allowance in bytes for vLLM's kernels and CUDA graphs. It has not been measured on a GPU."""

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        tokens = _padded(context, self._PAGE) + self._PAGE  # one page is never handed out
        tokens += self._PAGE if shape.recurrent_values else 0  # pages are enlarged to hold a recurrent state
        return shape.cached_values(tokens, 2 * self._BATCH + 2 * self._PAGE, keeps_latents=True)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        return _FP16 * self._BATCH * _activations(shape) + _FP32 * shape.vocabulary + self._KERNELS_AND_GRAPHS


class QtoolLoad(Runner):
    """Estimates memory for transformers' `generate`, which prefills at once and keeps all of a window's KV cache."""

    name = "qtool"

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        return shape.cached_values(context, None, keeps_latents=False)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        decoded_matrix = _FP32 * shape.hidden * shape.widest_step
        return self.value_bytes * context * _activations(shape) + decoded_matrix + _FP32 * shape.vocabulary


def _activations(shape: RunningShape) -> int:
    return shape.widest_step + 3 * shape.beside_every_block + 6 * shape.hidden


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
