"""Mixtures that route as DeepSeek-V3 does: GLM-4's, and those with latent attention."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
from gguf import ExpertGatingFuncType

from qtool.outputs.gguf.families.family import DRAFT_ROLES, QKV, Family, Settings
from qtool.outputs.gguf.tensor_mapping import Piece, TensorMapping, transposed_order

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\..+")


class RoutedBySigmoid(Family):
    biased_roles: ClassVar[tuple[str, ...]] = ("exp_probs_b",)
    needed_buffers = ("e_score_correction_bias",)
    own_settings: ClassVar[tuple[str, ...]] = (
        *("n_routed_experts", "n_shared_experts", "moe_intermediate_size", "first_k_dense_replace", "mlp_layer_types"),
        *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "num_nextn_predict_layers"),
    )

    @property
    def roles(self) -> dict[str, str]:
        return {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias", **DRAFT_ROLES}

    @property
    def experts(self) -> int:
        return self.config.n_routed_experts

    def faults(self) -> dict[str, object]:
        return super().faults() | {
            "a dense layer after one with experts": self._are_dense != sorted(self._are_dense)[::-1]
        }

    def settings(self) -> Settings:
        config = self.config
        groups = config.n_group or 1
        used_groups = config.topk_group or 1
        if used_groups >= groups:  # which is no grouping, and llama.cpp takes it only in that form
            groups = 1
            used_groups = 1
        own: Settings = {
            "leading_dense_block_count": sum(self._are_dense),
            "expert_feed_forward_length": config.moe_intermediate_size,
            "expert_shared_count": config.n_shared_experts,
            "expert_group_count": groups,
            "expert_group_used_count": used_groups,
            "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
            "expert_weights_scale": float(config.routed_scaling_factor),
            "expert_weights_norm": bool(config.norm_topk_prob),
        }
        return super().settings() | own

    @property
    def _are_dense(self) -> list[bool]:
        if kinds := getattr(self.config, "mlp_layer_types", None):
            return [kind == "dense" for kind in kinds]
        return [layer < self.config.first_k_dense_replace for layer in range(self.config.num_hidden_layers)]


class Glm4Moe(RoutedBySigmoid):
    name = "glm4moe"
    biased_roles = (*RoutedBySigmoid.biased_roles, *QKV)
    own_settings = (*RoutedBySigmoid.own_settings, "use_qk_norm", "partial_rotary_factor")

    def draft_key(self, stored_name: str) -> str | None:
        found = _IN_A_LAYER.fullmatch(stored_name)
        return stored_name if found and int(found[1]) >= self.config.num_hidden_layers else None


class DeepseekV3(RoutedBySigmoid):
    """llama.cpp caches the latent vector, and applies the matrix that expands it to the queries and the outputs."""

    name = "deepseek2"
    own_settings = (
        *RoutedBySigmoid.own_settings,
        *("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "qk_head_dim", "v_head_dim"),
        "rope_interleave",
    )

    @property
    def head_width(self) -> int:
        """Of the part that is rotated."""
        return self.config.qk_rope_head_dim

    @property
    def key_value_heads(self) -> int:
        return 1

    @property
    def rotary(self) -> dict[str, Any]:
        return {key: value for key, value in super().rotary.items() if key not in ("mscale", "mscale_all_dim")}

    def faults(self) -> dict[str, object]:
        config = self.config
        stated = super().rotary
        is_yarn = stated.get("rope_type") == "yarn"
        # llama.cpp knows some small models by their shapes, and reads no rank of the queries for those.
        depth = config.num_hidden_layers
        is_taken_for_lite = depth in (26, 27) or (depth, config.vocab_size) == (48, 128256)
        own = {
            "YaRN with mscale and mscale_all_dim other than 1": is_yarn
            and not (stated.get("mscale") == stated.get("mscale_all_dim") == 1 and "attention_factor" not in stated),
            "rotary scaling other than YaRN": not is_yarn and stated.get("rope_type", "default") != "default",
            "no shared expert": not config.n_shared_experts,
            "compressed queries at the depth of a model that has none": config.q_lora_rank and is_taken_for_lite,
            # transformers normalises the latent vectors with 1e-6 whatever this is, and llama.cpp with this.
            "an rms_norm_eps over 1e-5": config.rms_norm_eps > 1e-5,
        }
        return super().faults() | own

    def settings(self) -> Settings:
        config = self.config
        own: Settings = {
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
        if self.rotary.get("rope_type") == "yarn":
            own["rope.scaling.yarn_log_multiplier"] = 0.1
        return super().settings() | own

    def placed(self, place: TensorMapping) -> TensorMapping:
        if place.role == "attn_kv_b":
            return self._split_by_side(place)
        if place.role in ("attn_q", "attn_q_b", "attn_kv_a_mqa") and not self.config.rope_interleave:
            heads = 1 if place.role == "attn_kv_a_mqa" else self.config.num_attention_heads
            order = torch.arange(place.rows).view(heads, -1)
            rotated = order[:, -self.head_width :]
            rotated.copy_(rotated[:, transposed_order(self.head_width, 2, self.head_width // 2)])
            return replace(place, row_order=order.flatten())
        return place

    def _split_by_side(self, place: TensorMapping) -> TensorMapping:
        """The keys' rows are stored transposed, so no one grid could round both halves."""
        config = self.config
        heads = config.num_attention_heads
        keys = config.qk_nope_head_dim
        values = config.v_head_dim
        rows = torch.arange(place.rows).view(heads, keys + values)
        pieces = (
            Piece(place.name_for("attn_k_b"), (heads, place.columns, keys), 0, 0, heads * keys, is_transposed=True),
            Piece(place.name_for("attn_v_b"), (heads, values, place.columns), 0, heads * keys, heads * values),
        )
        order = torch.cat([rows[:, :keys].flatten(), rows[:, keys:].flatten()])
        return replace(place, stated_pieces=pieces, row_order=order, stays_float=True, float_dtype=torch.float16)
