"""Estimates the KV cache and buffers that each loader needs for one sequence, and gives its flags for that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from qtool.model.structure.running_shape import RunningShape
from qtool.numeric.cache_formats import CacheFormat

_FP16 = 2
_FP32 = 4


class Launch(NamedTuple):
    """The settings that make a loader run a model in the memory that was planned."""

    context: int
    cache: CacheFormat | None = None
    gpu_layers: int | None = None
    """llama.cpp's `-ngl`, or None for all layers."""
    cpu_moe_layers: int = 0
    """The number of first layers whose experts stay in system memory."""


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    value_bytes: int = _FP16
    """The bytes that one value takes in the KV cache, unless that is quantized."""
    cache: CacheFormat | None = None
    longest_context: int | None = None
    """The context length past which the loader's output differs from that of transformers, if there is one."""

    name: ClassVar[str]
    """The loader's key in a report's `runs_on`."""
    experts_on_the_cpu: ClassVar[str | None] = None
    """The loader's flag that keeps MoE experts on the CPU and the rest on the GPU."""

    @staticmethod
    def flags(launch: Launch) -> list[str]:
        return []

    def cache_bytes(self, shape: RunningShape, context: int) -> int:
        value_bytes = self.cache.bytes_per_value(self.value_bytes) if self.cache else self.value_bytes
        return math.ceil(value_bytes * self._cached_values(shape, context)) + _FP32 * shape.recurrent_values

    def program_bytes(self, shape: RunningShape) -> int:
        """Returns the system memory that the loader's own code and tokenizer take, where that has been measured."""
        return 0

    @abstractmethod
    def _cached_values(self, shape: RunningShape, context: int) -> int: ...

    @abstractmethod
    def overhead_bytes(self, shape: RunningShape, context: int) -> int: ...


@dataclass(frozen=True)
class LlamaCpp(Runner):
    """Estimates the memory of `llama-server` and `llama-cli`, with flash attention and batches of 512."""

    cuts_at_windows: bool
    keeps_latents: bool
    blocks_in_file: int
    """The number of blocks that `-ngl` counts, with any MTP layers."""

    name = "llama.cpp"
    experts_on_the_cpu = "--cpu-moe"
    _BATCH = 512
    _PADDING = 256
    _SMALL_TENSORS = 64
    """An allowance of values for each token, for positions, indices, a router's choices and alignment."""
    _CODE_BYTES = 48_000_000
    _TOKENIZER_BYTES_FOR_A_TOKEN = 400

    @staticmethod
    def flags(launch: Launch) -> list[str]:
        flags = ["-c", str(launch.context), "-np", "1"]
        flags += ["-ctk", launch.cache.name, "-ctv", launch.cache.name] if launch.cache else []
        flags += ["-ngl", "all" if launch.gpu_layers is None else str(launch.gpu_layers)]
        flags += ["--n-cpu-moe", str(launch.cpu_moe_layers)] if launch.cpu_moe_layers else []
        # By default it moves layers to keep 1 GiB free, and keeps gigabytes of earlier prompts and checkpoints.
        return [*flags, "--fit", "off", "--cache-ram", "0", "--ctx-checkpoints", "0"]

    def program_bytes(self, shape: RunningShape) -> int:
        return self._CODE_BYTES + self._TOKENIZER_BYTES_FOR_A_TOKEN * shape.vocabulary

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        window = self._window(shape)
        beyond = self._window_cells(window) - window if window else None
        return shape.cached_values(_padded(context, self._PADDING), beyond, keeps_latents=self.keeps_latents)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """Returns the size of the compute buffer, which holds a block's activations and masks, and of the logits."""
        return self._buffer_bytes(shape, context, shape.widest_in_ggml + 5 * shape.hidden) + _FP32 * shape.vocabulary

    def split_overhead_bytes(
        self, shape: RunningShape, context: int, *, moves_experts: bool, moves_blocks: bool
    ) -> tuple[int, int]:
        """Returns the buffers on a GPU and in system memory. The copies of the hidden state are as the server logs."""
        copies = 2 if moves_blocks else 6 if moves_experts and shape.recurrent_values else 4
        on_the_gpu = self._buffer_bytes(shape, context, shape.widest_in_ggml + copies * shape.hidden)
        if moves_blocks:
            return on_the_gpu, self.overhead_bytes(shape, context)
        inputs = 4 * shape.hidden + shape.beside_every_block
        width = max(inputs, moves_experts * (shape.routed_in_ggml + 2 * shape.hidden + shape.beside_every_block))
        return on_the_gpu, self._buffer_bytes(shape, context, width) + _FP32 * shape.vocabulary

    def _buffer_bytes(self, shape: RunningShape, context: int, width: int) -> int:
        context = _padded(context, self._PADDING)
        window = self._window(shape)
        masked = (context if shape.attention else 0) + (min(context, self._window_cells(window)) if window else 0)
        return min(self._BATCH, context) * (_FP16 * masked + _FP32 * (width + self._SMALL_TENSORS))

    def _window(self, shape: RunningShape) -> int | None:
        return next((each.window for each in shape.attention if each.window and self.cuts_at_windows), None)

    def _window_cells(self, window: int) -> int:
        return _padded(window + self._BATCH, self._PADDING)


class MlxLm(Runner):
    name = "mlx"
    _BATCH = 2048
    _BATCH_WITH_A_QUANTIZED_CACHE = 128
    """Attention on a quantized cache is not fused, so a batch holds its scores for every head."""
    _FUSED_HEAD_SIZES = (64, 80, 128)
    """Those for which Metal fuses a prompt's attention on a float cache."""
    _PADDING = 256

    @staticmethod
    def flags(launch: Launch) -> list[str]:
        if not launch.cache:
            return ["--max-kv-size", str(launch.context)]
        flags = ["--kv-bits", str(launch.cache.bits), "--quantized-kv-start", "0", "--prompt-cache-size", "1"]
        return [*flags, "--prefill-step-size", str(MlxLm._BATCH_WITH_A_QUANTIZED_CACHE)]

    def _cached_values(self, shape: RunningShape, context: int) -> int:
        return shape.cached_values(_padded(context, self._PADDING), self._BATCH, keeps_latents=True)

    def overhead_bytes(self, shape: RunningShape, context: int) -> int:
        """Returns the bytes of one batch's activations and logits, and of the copy made as a layer's KV cache grows."""
        growing = context * max((each.width for each in shape.attention), default=0)
        batch = min(self._BATCH_WITH_A_QUANTIZED_CACHE if self.cache else self._BATCH, context)
        is_fused = not self.cache and shape.head_size in self._FUSED_HEAD_SIZES
        # Unfused attention holds every head's scores twice, and a boolean causal mask.
        attention = 0 if is_fused else batch * context * (2 * shape.heads * self.value_bytes + 1)
        return self.value_bytes * (batch * _activations(shape) + growing) + attention + _FP32 * shape.vocabulary


class Vllm(Runner):
    name = "vllm"
    _BATCH = 2048
    _PAGE = 64
    _KERNELS_AND_GRAPHS = 1 << 29
    """An allowance in bytes for vLLM's kernels and CUDA graphs. It has not been measured on a GPU."""

    @staticmethod
    def flags(launch: Launch) -> list[str]:
        return ["--max-model-len", str(launch.context), "--max-num-seqs", "1", "--max-num-batched-tokens", "2048"]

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
