"""Collects the dimensions of a model that decide how much memory quantizing it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, NamedTuple

import torch

from qtool.model.layers import Layer, is_within
from qtool.model.structure.decoder_settings import int_setting
from qtool.model.structure.skeleton import Skeleton

ROUNDING_BYTES = 16
"""The bytes of working memory for each weight of the matrix being rounded."""
WIDEST_FULL_HESSIAN = 4096
"""A layer with no more inputs than this gets its full Hessian, however few the calibration tokens."""
_TOKENS_FOR_A_COLUMN = 2  # with fewer, a full Hessian is damped so much that it gains little over a sketch
STACK_BYTES = 1 << 27
"""The memory limit for the weights and Hessians of the MoE experts that are rounded in one batch."""
_COPIES_IN_A_STREAM = 3
"""The copies of the hidden states that are kept: the embeddings, and a block's inputs and outputs."""
_COPIES_OF_SCORES = 3
"""The score matrices that eager attention holds: the products, the masked scores, and their softmax."""
_COPIES_OF_A_MASK = 2
_DELTA_ATTENTION_CHUNK = 64


def is_sketched(columns: int, rows: int, tokens: int) -> bool:
    """True if a dense layer's full Hessian would be larger than its weights, and too wide for so few tokens."""
    return columns > max(WIDEST_FULL_HESSIAN, rows, tokens // _TOKENS_FOR_A_COLUMN)


def experts_at_once(input_group: Sequence[Layer]) -> int:
    """Returns how many MoE experts are rounded in one batch, given one expert's layers that share an input."""
    columns = input_group[0].columns
    rows = sum(layer.rows for layer in input_group)
    return max(1, STACK_BYTES // (4 * columns * (columns + rows)))


class Memory(NamedTuple):
    """A memory requirement in bytes."""

    working: int
    stored: int = 0
    """The bytes of stored activations, which can spill to disk."""


@dataclass(frozen=True)
class Sizes:
    layers: list[Layer]
    """The layers of the largest block. One MoE expert stands for all, since they are rounded in turn."""
    block_weights: int
    embedding_weights: int
    """The number of weights in the largest tensor outside the blocks, which is usually the embedding."""
    stored_dtype: torch.dtype
    score_copies: int = 0
    """How many numbers attention holds at once for each pair of tokens."""
    state_width: int = 0
    """How many numbers a state-space or linear-attention layer holds at once for each token."""
    fp32_score_copies: int = 0
    """The extra attention scores per token pair that an accelerator holds when it computes GQA in fp32, unfused."""
    window_tokens: int = 0
    batch_tokens: int = 0
    total_tokens: int = 0
    compute_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, outline: Skeleton, stored_dtype: torch.dtype, *, on_an_accelerator: bool = False) -> "Sizes":
        config = outline.model.config.get_text_config()
        if int_setting(config, "H_cycles"):  # HRM loops over two stacks, so a run finds that it must hold all blocks
            outline = outline.as_one_block()
        weights = {key: math.prod(shape) for key, shape in outline.shapes.items()}
        by_block = {name: sum(weights.get(key, 0) for key in outline.keys_of(name)) for name in outline.blocks}
        largest = max(by_block, key=by_block.__getitem__)
        layers = [layer for layer in outline.layers.values() if is_within(layer.name, largest) and not layer.is_repeat]
        embedding = max(weights.get(key, 0) for key in outline.outer_keys or weights)
        scores = _score_copies(config)
        states = _state_width(config, layers)
        is_unfused_in_fp32 = on_an_accelerator and config._attn_implementation != "eager"
        fp32_scores = _COPIES_OF_SCORES * int_setting(config, "num_attention_heads") if is_unfused_in_fp32 else 0
        return cls(layers, by_block[largest], embedding, stored_dtype, scores, states, fp32_scores)

    @property
    def mixing_bytes(self) -> int:
        """Returns the bytes that attention or an SSM needs for a micro-batch. Attention is quadratic in length."""
        copies = self.score_copies + (self.fp32_score_copies if self.compute_dtype == torch.float32 else 0)
        return 4 * self.batch_tokens * (copies * self.window_tokens + self.state_width)

    @property
    def graph_bytes(self) -> int:
        """Returns the bytes that autograd saves for a micro-batch in one block, with attention unfused on a GPU."""
        mixing_bytes = replace(self, compute_dtype=torch.float32).mixing_bytes
        return 4 * self.batch_tokens * sum(layer.rows + layer.columns for layer in self.layers) + 2 * mixing_bytes

    @property
    def hidden_size(self) -> int:
        return median_low([layer.columns for layer in self.layers] or [0])

    @property
    def widest_full_hessian(self) -> int:
        tokens = self.total_tokens
        full = (layer for layer in self.layers if layer.expert or not is_sketched(layer.columns, layer.rows, tokens))
        return max([self.hidden_size, *(layer.columns for layer in full)])

    @property
    def widest(self) -> int:
        return max((max(layer.rows, layer.columns) for layer in self.layers), default=0)

    @property
    def largest_matrix(self) -> int:
        """Returns the number of values in the largest weight matrix, or in a batch of experts with their Hessians."""
        in_a_stack = min(STACK_BYTES // 4, self.block_weights) if any(layer.expert for layer in self.layers) else 0
        return max([in_a_stack, *(layer.rows * layer.columns for layer in self.layers)])

    @property
    def stored_block_bytes(self) -> int:
        return self.block_weights * self.stored_dtype.itemsize

    @property
    def running_bytes(self) -> int:
        """Returns the bytes needed to run a micro-batch through a block and accumulate its Hessians."""
        return self.batch_tokens * self.widest * (3 * self.compute_dtype.itemsize + 4) + self.mixing_bytes

    @property
    def stream_bytes(self) -> int:
        return _COPIES_IN_A_STREAM * self.total_tokens * self.hidden_size * self.compute_dtype.itemsize


def _score_copies(config: Any) -> int:
    """Counts attention's values per token pair: masks, scores if eager, and those of a sparse-attention indexer."""
    masks_each_head = hasattr(config, "keep_window_size")  # Doge's masks are as large as scores
    has_position_bias = hasattr(config, "rel_extent")  # so is Inkling's bias, with which attention is not fused
    is_eager = config._attn_implementation == "eager" or masks_each_head or has_position_bias
    eager_heads = int_setting(config, "num_attention_heads") if is_eager else 0
    indexer_heads = int_setting(config, "index_n_heads", "indexer_n_heads")
    biases = eager_heads if has_position_bias else 0
    # Each of ProphetNet's n-gram streams attends to twice the tokens, with a mask and a position bias for each head.
    ngram_scores = 2 * int_setting(config, "ngram") * int_setting(config, "num_decoder_attention_heads")
    for_ngrams = (_COPIES_OF_SCORES + _COPIES_OF_A_MASK) * ngram_scores
    return _COPIES_OF_A_MASK + _COPIES_OF_SCORES * (eager_heads + indexer_heads) + biases + for_ngrams


def _state_width(config: Any, layers: Sequence[Layer]) -> int:
    """Counts the values per token of a state-space or linear-attention layer that runs without its own kernel."""
    # Mamba materializes its state at every token.
    inner = max((layer.columns for layer in layers if layer.name.endswith("out_proj")), default=0)
    states = int_setting(config, "state_size", "mamba_d_state", "ssm_state_size") * inner
    # Kimi Delta Attention has a decay for each channel and each pair of tokens in a chunk.
    decays = _DELTA_ATTENTION_CHUNK * int_setting(config, "linear_num_heads") * int_setting(config, "linear_head_dim")
    return _COPIES_OF_SCORES * max(states, decays)
