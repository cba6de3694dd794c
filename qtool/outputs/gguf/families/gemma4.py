"""Gemma 4, dense and mixtures. Its layers with full attention have wider heads than the others."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.tensor_mapping import TensorMapping

_NOT_ROTATED = 1e30
"""llama.cpp rotates whole heads, so a frequency that the model lacks is divided away."""


class Gemma4(Family):
    name = "gemma4"
    activation = "gelu_pytorch_tanh"
    has_windows = True
    needed_buffers = ("layer_scalar",)
    own_settings = (
        *("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config", "attention_k_eq_v"),
        *("vocab_size_per_layer_input", "hidden_size_per_layer_input", "num_kv_shared_layers", "use_double_wide_mlp"),
        *("enable_moe_block", "top_k_experts", "moe_intermediate_size"),
    )

    @property
    def roles(self) -> dict[str, str]:
        return {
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
        """The share of a head that is rotated goes into a tensor."""
        stated = self.config.rope_parameters["full_attention"]
        kept = {key: value for key, value in stated.items() if key != "partial_rotary_factor"}
        return kept | {"rope_type": "default"} if stated.get("rope_type") == "proportional" else stated

    def faults(self) -> dict[str, object]:
        config = self.config
        sliding = self.config.rope_parameters["sliding_attention"]
        first_shared = config.num_hidden_layers - config.num_kv_shared_layers
        has_own_tables = config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size
        own = {
            "bidirectional attention": config.use_bidirectional_attention == "all",
            "rotary scaling": self.rotary.get("rope_type", "default") != "default"
            or sliding.get("rope_type", "default") != "default",
            "heads of several widths in layers of one kind": len(
                set(zip(self._slides, self._by_layer("head_dim"), strict=True))
            )
            > 2,
            "another vocabulary for its per-layer embeddings": has_own_tables,
            # llama.cpp takes the shared keys from the last two layers that have their own.
            "keys that are shared from earlier layers": config.num_kv_shared_layers
            and self._slides[first_shared - 2 : first_shared] != [True, False],
        }
        return super().faults() | own

    def settings(self) -> Settings:
        config = self.config
        sliding_width = self._by_layer("head_dim")[0]
        own: Settings = {
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": self._slides,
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

    def placed(self, place: TensorMapping) -> TensorMapping:
        return replace(place, float_dtype=torch.float16) if place.role == "per_layer_model_proj" else place

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        stated = self.config.rope_parameters["full_attention"]
        pairs = self.head_width // 2
        share = stated.get("partial_rotary_factor", 1) if stated.get("rope_type") == "proportional" else 1
        return {"rope_freqs.weight": torch.where(torch.arange(pairs) < int(share * pairs), 1.0, _NOT_ROTATED)}

    @property
    def _slides(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.config.layer_types]

    def _by_layer(self, key: str) -> list[int]:
        return [getattr(self.config.per_layer_config[layer], key) for layer in range(self.config.num_hidden_layers)]
