"""Describes Gemma 4, dense and MoE, for GGUF. Its full-attention layers have wider heads than the others."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.tensor_mapping import TensorMapping

_NOT_ROTATED = 1e30
"""The divisor that turns a RoPE frequency off. It is needed because llama.cpp rotates whole heads."""


class Gemma4(Family):
    name = "gemma4"
    activation = "gelu_pytorch_tanh"
    has_sliding_window = True
    needed_buffers = ("layer_scalar",)
    own_settings = (
        *("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config", "attention_k_eq_v"),
        *("vocab_size_per_layer_input", "hidden_size_per_layer_input", "num_kv_shared_layers", "use_double_wide_mlp"),
        *("enable_moe_block", "top_k_experts", "moe_intermediate_size"),
    )
    roles: ClassVar = {
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    @property
    def experts(self) -> int:
        return self.config.num_experts if self.config.enable_moe_block else 0

    @property
    def used_experts(self) -> int:
        return self.config.top_k_experts

    @property
    def head_width(self) -> int:
        return self._by_layer("head_dim")[-1]

    @property
    def key_value_heads(self) -> list[int]:
        return self._by_layer("num_key_value_heads")

    @property
    def rotary(self) -> dict[str, Any]:
        """The RoPE parameters of the full-attention layers. A partial rotary factor is stored in a tensor instead."""
        stated = self.config.rope_parameters["full_attention"]
        kept = {key: value for key, value in stated.items() if key != "partial_rotary_factor"}
        return kept | {"rope_type": "default"} if stated.get("rope_type") == "proportional" else stated

    def faults(self) -> dict[str, object]:
        config = self.config
        sliding = self.config.rope_parameters["sliding_attention"]
        first_shared = config.num_hidden_layers - config.num_kv_shared_layers
        other_vocabulary = config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size
        kinds_and_widths = set(zip(self._is_sliding, self._by_layer("head_dim"), strict=True))
        # llama.cpp takes the shared KV cache from the last two layers that have their own.
        shares_last_two = self._is_sliding[first_shared - 2 : first_shared] == [True, False]
        return super().faults() | {
            "bidirectional attention": config.use_bidirectional_attention == "all",
            "RoPE scaling": any(each.get("rope_type", "default") != "default" for each in (self.rotary, sliding)),
            "heads of several widths in layers of one kind": len(kinds_and_widths) > 2,
            "another vocabulary for its per-layer embeddings": other_vocabulary,
            "a KV cache that is shared from earlier layers": config.num_kv_shared_layers and not shares_last_two,
        }

    def settings(self) -> Settings:
        config = self.config
        sliding_width = self._by_layer("head_dim")[0]
        own: Settings = {
            "attention.sliding_window_pattern": self._is_sliding,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "attention.key_length_swa": sliding_width,
            "attention.value_length_swa": sliding_width,
            "rope.dimension_count_swa": sliding_width,
            "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        }
        if self.experts:
            own["expert_feed_forward_length"] = config.moe_intermediate_size
        return super().settings() | own

    def adjusted(self, mapping: TensorMapping) -> TensorMapping:
        return replace(mapping, float_dtype=torch.float16) if mapping.role == "per_layer_model_proj" else mapping

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        stated = self.config.rope_parameters["full_attention"]
        pairs = self.head_width // 2
        share = stated.get("partial_rotary_factor", 1) if stated.get("rope_type") == "proportional" else 1
        return {"rope_freqs.weight": torch.where(torch.arange(pairs) < int(share * pairs), 1.0, _NOT_ROTATED)}

    @property
    def _is_sliding(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.config.layer_types]

    def _by_layer(self, key: str) -> list[int]:
        return [getattr(self.config.per_layer_config[layer], key) for layer in range(self.config.num_hidden_layers)]
