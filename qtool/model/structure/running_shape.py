"""Counts the values that an LM holds at inference beside its weights: KV cache, recurrent state and activations."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qtool.model.structure.decoder_settings import int_setting
from qtool.model.structure.skeleton import Skeleton

_IN_A_BLOCK = re.compile(r"\D*\.(?P<block>\d+)(?P<inner>\..+)")
_FUSED_QKV = (".qkv_proj.weight", ".query_key_value.weight", ".c_attn.weight", ".Wqkv.weight", ".W_pack.weight")
_STATE_SIZES = ("mamba_d_state", "ssm_state_size", "state_size", "linear_key_head_dim", "linear_head_dim")
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "experts_per_token")
_COPIES_OF_PER_LAYER_INPUTS = 4
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of one block's parameters, by their names within it. A linear layer's is [outputs, inputs]."""


@dataclass(frozen=True)
class Attention:
    block: int
    width: int
    """The number of values in one token's keys and values together."""
    latent_width: int | None
    """The number of values per token in the compressed KV cache of MLA, for engines that support it."""
    window: int | None


@dataclass(frozen=True)
class RunningShape:
    attention: list[Attention]
    """The attention layers that have a KV cache of their own, without those that reuse another layer's."""
    recurrent_by_block: list[int]
    """The number of values in each block's recurrent state and convolution buffer."""
    heads: int
    head_size: int
    vocabulary: int
    hidden: int
    widest_step: int
    """The peak number of activations per token that are alive at once inside a block."""
    beside_every_block: int
    """The activations per token that live through all blocks, such as per-layer input embeddings."""
    widest_in_ggml: int
    """The same peak as llama.cpp's allocator has it, with those that live through all blocks."""
    routed_in_ggml: int
    """The activations per token that llama.cpp holds for the routed experts."""

    @property
    def recurrent_values(self) -> int:
        return sum(self.recurrent_by_block)

    def of_blocks(self, blocks: range) -> "RunningShape":
        """Returns the shape with the caches and the states of these blocks alone."""
        attention = [each for each in self.attention if each.block in blocks]
        return replace(self, attention=attention, recurrent_by_block=[self.recurrent_by_block[i] for i in blocks])

    def cached_values(self, tokens: int, tokens_past_a_window: int | None, *, keeps_latents: bool) -> int:
        """Counts the KV cache's values. A sliding-window layer keeps `tokens_past_a_window` extra, or all if None."""
        return sum(
            (each.latent_width if keeps_latents and each.latent_width else each.width)
            * (min(tokens, each.window + tokens_past_a_window) if each.window and tokens_past_a_window else tokens)
            for each in self.attention
        )


def running_shape(skeleton: Skeleton) -> RunningShape:
    config = skeleton.model.config.get_text_config()
    blocks = _blocks(skeleton)
    hidden = skeleton.model.get_input_embeddings().weight.shape[1]
    own_caches = len(blocks) - int_setting(config, "num_kv_shared_layers")
    found = [_attention(index, shapes, config) for index, shapes in enumerate(blocks[:own_caches])]
    attention = [each for each in found if each]
    recurrent = [_recurrent_values(shapes, config) for shapes in blocks]
    if not (attention or any(recurrent)):  # its layers have other names, so count the most that they could keep
        attention = [Attention(index, 2 * hidden, None, None) for index in range(len(blocks))]
    per_layer = len(blocks) * int_setting(config, "hidden_size_per_layer_input")
    routed = max((_routed_in_ggml(shapes, config, hidden) for shapes in blocks), default=0)
    dense = max((_dense_in_ggml(shapes, config) for shapes in blocks), default=0)
    heads = int_setting(config, "num_attention_heads")
    return RunningShape(
        attention,
        recurrent,
        heads=heads,
        head_size=int_setting(config, "head_dim") or hidden // max(1, heads),
        vocabulary=skeleton.vocabulary,
        hidden=hidden,
        widest_step=max((_widest_step(shapes, config, hidden) for shapes in blocks), default=0),
        beside_every_block=per_layer,
        widest_in_ggml=max(max(dense, routed) + per_layer, _COPIES_OF_PER_LAYER_INPUTS * per_layer),
        routed_in_ggml=routed,
    )


def block_of(key: str) -> int | None:
    """Returns the index of the decoder block that holds a tensor, or None if the tensor is outside the blocks."""
    within = _IN_A_BLOCK.fullmatch(key)
    return int(within["block"]) if within else None


def experts_per_token(config: Any) -> int | None:
    """Returns how many experts an MoE model routes each token to, or None if its config does not say."""
    return int_setting(config.get_text_config(), *_TOP_K_KEYS) or None


def used_share_of_experts(skeleton: Skeleton, experts: int) -> float:
    """Returns the fraction of an MoE block's `experts` that each token is routed to."""
    return min(1, (experts_per_token(skeleton.model.config) or experts) / experts)


def _blocks(skeleton: Skeleton) -> list[Shapes]:
    blocks: dict[int, dict[str, tuple[int, ...]]] = {}
    for key in skeleton.text_keys:
        if key in skeleton.shapes and (within := _IN_A_BLOCK.fullmatch(key)):
            layer = skeleton.layers.get(key.removesuffix(".weight"))
            shape = (layer.rows, layer.columns) if layer else skeleton.shapes[key]
            blocks.setdefault(int(within["block"]), {})[within["inner"]] = shape
    return [blocks[index] for index in sorted(blocks)]


def _attention(block: int, shapes: Shapes, config: Any) -> Attention | None:
    window = _window(config, block)
    recurrent = tuple(name.removesuffix("A_log") for name in shapes if name.endswith(".A_log"))
    own = {name: shape for name, shape in shapes.items() if not name.startswith(recurrent)}
    if latent := _rows(own, ".kv_a_proj_with_mqa.weight"):
        expanded = _rows(own, ".kv_b_proj.weight") + config.num_attention_heads * config.qk_rope_head_dim
        return Attention(block, expanded, latent, window)
    if keys := _rows(own, ".k_proj.weight"):
        return Attention(block, keys + (_rows(own, ".v_proj.weight") or keys), None, window)
    if fused := next((shape for name, shape in own.items() if name.endswith(_FUSED_QKV)), None):
        head = int_setting(config, "head_dim") or fused[1] // config.num_attention_heads
        return Attention(block, fused[0] - head * config.num_attention_heads, None, window)
    return None


def _window(config: Any, block: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    key = _WINDOWS.get(kinds[block] if kinds and block < len(kinds) else "sliding_attention")
    return (int_setting(config, key) or None) if key else None


def _recurrent_values(shapes: Shapes, config: Any) -> int:
    kernels = [shape for name, shape in shapes.items() if "conv" in name and len(shape) == 3]
    values = sum(channels * (width - 1) for channels, _, width in kernels)
    for name, shape in shapes.items():
        if name.endswith(".A_log"):
            outputs = (name.replace("A_log", f"{leaf}.weight") for leaf in ("out_proj", "o_proj"))
            inner = next((shapes[each][1] for each in outputs if each in shapes), 0)
            values += math.prod(shape) if len(shape) == 2 else inner * int_setting(config, *_STATE_SIZES)
    return values


def _widest_step(shapes: Shapes, config: Any, hidden: int) -> int:
    """Estimates a block's peak activations per token: an MLP's gate, up and product, or an SSM's projections."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    dense = max((max(shape) for name, shape in matrices.items() if ".experts." not in name), default=0)
    expert = _expert_width(shapes)
    routed = (experts_per_token(config) or 1) * (3 * expert + 2 * hidden) if expert else 0
    convolved = sum(shape[0] for name, shape in shapes.items() if "conv" in name and len(shape) == 3)
    return max(3 * dense, routed, 5 * convolved)


def _dense_in_ggml(shapes: Shapes, config: Any) -> int:
    """Estimates llama.cpp's peak activations per token in a block's MLP, projections, convolution or MLA."""
    matrices = [shape for name, shape in shapes.items() if len(shape) == 2 and ".experts." not in name]
    projected = max((max(3 * columns, 3 * rows // 2) for rows, columns in matrices), default=0)
    convolved = sum(shape[0] for name, shape in shapes.items() if "conv" in name and len(shape) == 3)
    absorbed = 0
    if latent := _rows(shapes, ".kv_a_proj_with_mqa.weight"):
        absorbed = config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + 2 * latent)
    return max(projected, 3 * convolved, absorbed)


def _routed_in_ggml(shapes: Shapes, config: Any, hidden: int) -> int:
    """Counts each chosen expert's gate, up and product, and its output unless that fits where the first two were."""
    width = _expert_width(shapes)
    return (experts_per_token(config) or 1) * (3 * width + hidden * (2 * width < hidden)) if width else 0


def _expert_width(shapes: Shapes) -> int:
    return next((shape[1] for name, shape in shapes.items() if name.endswith(".experts.0.down_proj.weight")), 0)


def _rows(shapes: Shapes, ending: str) -> int:
    return next((shape[0] for name, shape in shapes.items() if name.endswith(ending)), 0)
