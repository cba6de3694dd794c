"""The memory that each loader needs to run one sequence, beside the weights, and its flags for that sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from qtool.model.structure.running_shape import RunningShape

_FP16 = 2
_FP32 = 4


@dataclass(frozen=True)
class Runner(ABC):
    longest_context: int | None = field(default=None, kw_only=True)
    """Past this, the loader computes another model than transformers does."""

    name: ClassVar[str]
    """As in a report's `runs_on`."""
    context_flags: ClassVar[str] = ""
    experts_on_the_cpu: ClassVar[str | None] = None
    """The flag that keeps them there, and the rest on the GPU."""

    @abstractmethod
    def cache_bytes(self, shape: RunningShape, context: int) -> int: ...

    @abstractmethod
    def overhead_bytes(self, shape: RunningShape, context: int) -> int: ...


@dataclass(frozen=True)
class LlamaCpp(Runner):
    """With its defaults: an fp16 cache, flash attention, and 512 tokens at a time."""

    cuts_at_windows: bool
    keeps_latents: bool

    name = "llama.cpp"
    context_flags = "-c {context} -np 1"
    experts_on_the_cpu = "--cpu-moe"
    _BATCH = 512
    _PADDING = 256

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        windows = (each.window for each in shape.attention if each.window and self.cuts_at_windows)
        beyond = next((_padded(window + self._BATCH, self._PADDING) - window for window in windows), None)
        cached = shape.cached_values(_padded(context, self._PADDING), beyond, keeps_latents=self.keeps_latents)
        return _FP16 * cached + _FP32 * shape.recurrent_values

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """One buffer serves the blocks, with their attention mask in two dtypes, and then the logits."""
        context = _padded(context, self._PADDING)
        mask = (_FP16 + _FP32) * context if shape.attention else 0
        in_a_block = mask + _FP32 * (shape.widest_step + 3 * shape.beside_every_block)
        # The fp32 mask may leave a gap that the logits are too large for.
        at_the_head = _FP32 * (shape.vocabulary + (context if shape.attention and context < shape.vocabulary else 0))
        alive_throughout = _FP32 * 7 * shape.hidden
        return min(self._BATCH, context) * (max(in_a_block, at_the_head) + alive_throughout) + _FP32 * shape.vocabulary


@dataclass(frozen=True)
class MlxLm(Runner):
    value_bytes: int

    name = "mlx"
    context_flags = "--max-kv-size {context}"
    _BATCH = 2048
    _PADDING = 256

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        cached = shape.cached_values(_padded(context, self._PADDING), self._BATCH, keeps_latents=True)
        return self.value_bytes * cached + _FP32 * shape.recurrent_values

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """A layer's cache is copied as it grows."""
        growing = context * max((each.width for each in shape.attention), default=0)
        return self.value_bytes * (min(self._BATCH, context) * _activations(shape) + growing) + _FP32 * shape.vocabulary


@dataclass(frozen=True)
class Vllm(Runner):
    value_bytes: int
    """Of the cache."""

    name = "vllm"
    context_flags = "--max-model-len {context} --max-num-seqs 1 --max-num-batched-tokens 2048"
    _BATCH = 2048
    _PAGE = 64
    _KERNELS_AND_GRAPHS = 1 << 29
    """An allowance. It has not been measured on a GPU."""

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        """One page is never handed out."""
        tokens = _padded(context, self._PAGE) + self._PAGE
        cached = shape.cached_values(tokens, self._BATCH + 2 * self._PAGE, keeps_latents=True)
        return self.value_bytes * cached + _FP32 * shape.recurrent_values

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        return _FP16 * self._BATCH * _activations(shape) + _FP32 * shape.vocabulary + self._KERNELS_AND_GRAPHS


@dataclass(frozen=True)
class QtoolLoad(Runner):
    """transformers' `generate`, which takes the whole prompt at once. Its cache of a window is a view of all of it."""

    value_bytes: int

    name = "qtool"

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        cached = shape.cached_values(context, None, keeps_latents=False)
        return self.value_bytes * cached + _FP32 * shape.recurrent_values

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        decoded_matrix = _FP32 * shape.hidden * shape.widest_step
        return self.value_bytes * context * _activations(shape) + decoded_matrix + _FP32 * shape.vocabulary


def _activations(shape: RunningShape) -> int:
    return shape.widest_step + 3 * shape.beside_every_block + 6 * shape.hidden


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
