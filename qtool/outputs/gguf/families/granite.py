"""Describes Granite 3 and 4 for GGUF: dense, MoE, and hybrids with Mamba layers."""

import math
from dataclasses import replace
from typing import ClassVar

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.families.llama import Llama
from qtool.outputs.gguf.tensor_mapping import TensorMapping


class Granite(Family):
    interleaves_rope = True
    biased_roles: ClassVar[tuple[str, ...]] = Llama.biased_roles
    own_settings: ClassVar[tuple[str, ...]] = (
        *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    )
    roles: ClassVar = {"block_sparse_moe.router": "ffn_gate_inp.weight"}

    @property
    def architecture(self) -> str:
        return "granitemoe" if self.experts else "granite"

    def settings(self) -> Settings:
        multipliers = {
            "attention.scale": self.config.attention_multiplier or self.head_width**-0.5,
            "embedding_scale": self.config.embedding_multiplier,
            "residual_scale": self.config.residual_multiplier,
            "logit_scale": self.config.logits_scaling,
        }
        return super().settings() | {key: float(value) for key, value in multipliers.items()}


class Granite4(Granite):
    """Describes Granite 4 for GGUF. In a model without experts, the "shared" MLP is the only one."""

    biased_roles = (*Granite.biased_roles, "ssm_conv1d", "ssm_dt")
    own_settings = (
        *Granite.own_settings,
        *("shared_intermediate_size", "position_embedding_type", "time_step_limit", "mamba_expand", "mamba_n_groups"),
        *("mamba_d_conv", "mamba_d_state", "mamba_n_heads", "mamba_d_head", "mamba_proj_bias"),
    )
    roles: ClassVar = {
        **Granite.roles,
        "shared_mlp.input_linear": "ffn_gate_shexp.weight",
        "shared_mlp.output_linear": "ffn_down_shexp.weight",
        "mamba.dt_bias": "ssm_dt.bias",
    }

    @property
    def architecture(self) -> str:
        return "granitehybrid" if self._has_mamba else super().architecture

    def faults(self) -> dict[str, object]:
        config = self.config
        has_mamba = self._has_mamba
        step_limit = tuple(getattr(config, "time_step_limit", ()) or ())
        return super().faults() | {
            f"mamba_expand = {config.mamba_expand}": has_mamba and config.mamba_expand != 2,
            f"mamba_d_state = {config.mamba_d_state}": has_mamba and 2 * config.hidden_size % config.mamba_d_state,
            "Mamba layers with several groups": has_mamba and config.mamba_n_groups != 1,
            "a limit on Mamba's time step": step_limit not in ((), (0, math.inf)),
        }

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings()
        width_key = "expert_shared_feed_forward_length" if self.experts else "feed_forward_length"
        settings[width_key] = config.shared_intermediate_size
        settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"  # False turns RoPE off
        if not self._has_mamba:
            return settings
        return settings | {
            "attention.head_count_kv": self.key_value_heads_by_layer(),
            "ssm.conv_kernel": config.mamba_d_conv,
            "ssm.state_size": config.mamba_d_state,
            "ssm.group_count": config.mamba_n_groups,
            "ssm.time_step_rank": config.mamba_n_heads,
            "ssm.inner_size": config.mamba_expand * config.hidden_size,
        }

    def adjusted(self, mapping: TensorMapping) -> TensorMapping:
        if not self.experts:
            mapping = replace(mapping, role=mapping.role.removesuffix("_shexp"))
        if mapping.role in ("ffn_gate", "ffn_gate_shexp"):
            mapping = replace(mapping, second_role=mapping.role.replace("gate", "up"))
        if mapping.role in ("ssm_a", "ssm_d"):
            mapping = replace(mapping, file_shape=(*mapping.shape, 1))
        return super().adjusted(mapping)

    @property
    def _has_mamba(self) -> bool:
        return not all(self.key_value_heads_by_layer())
