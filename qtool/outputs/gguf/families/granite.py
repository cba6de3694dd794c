"""Granite 3 and 4: dense, mixtures, and hybrids with Mamba layers."""

import math
from dataclasses import replace
from typing import ClassVar

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.families.llama import Llama
from qtool.outputs.gguf.tensor_mapping import NEGATED_EXP, TensorMapping


class Granite(Family):
    pairs_rows = True
    biased_roles: ClassVar[tuple[str, ...]] = Llama.biased_roles
    own_settings: ClassVar[tuple[str, ...]] = (
        *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    )

    @property
    def architecture(self) -> str:
        return "granitemoe" if self.experts else "granite"

    @property
    def roles(self) -> dict[str, str]:
        return {"block_sparse_moe.router": "ffn_gate_inp.weight"}

    def settings(self) -> Settings:
        multipliers = {
            "attention.scale": self.config.attention_multiplier or self.head_width**-0.5,
            "embedding_scale": self.config.embedding_multiplier,
            "residual_scale": self.config.residual_multiplier,
            "logit_scale": self.config.logits_scaling,
        }
        return super().settings() | {key: float(value) for key, value in multipliers.items()}


class Granite4(Granite):
    """Without experts, its "shared" MLP is the only one."""

    biased_roles = (*Granite.biased_roles, "ssm_conv1d", "ssm_dt")
    own_settings = (
        *Granite.own_settings,
        *("shared_intermediate_size", "position_embedding_type", "time_step_limit", "mamba_expand", "mamba_n_groups"),
        *("mamba_d_conv", "mamba_d_state", "mamba_n_heads", "mamba_d_head", "mamba_proj_bias"),
    )

    @property
    def architecture(self) -> str:
        return "granitehybrid" if self._has_mamba else super().architecture

    @property
    def roles(self) -> dict[str, str]:
        kind = "_shexp" if self.experts else ""
        own = {
            "shared_mlp.input_linear": f"ffn_gate{kind}.weight",
            "shared_mlp.output_linear": f"ffn_down{kind}.weight",
            "mamba.dt_bias": "ssm_dt.bias",
        }
        return super().roles | own

    def faults(self) -> dict[str, object]:
        config = self.config
        own = {
            f"mamba_expand = {config.mamba_expand}": self._has_mamba and config.mamba_expand != 2,
            f"mamba_d_state = {config.mamba_d_state}": self._has_mamba
            and 2 * config.hidden_size % config.mamba_d_state,
            "Mamba layers with several groups": self._has_mamba and config.mamba_n_groups != 1,
            "a limit on Mamba's time step": tuple(getattr(config, "time_step_limit", ()) or ())
            not in ((), (0, math.inf)),
        }
        return super().faults() | own

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings()
        settings["expert_shared_feed_forward_length" if self.experts else "feed_forward_length"] = (
            config.shared_intermediate_size
        )
        settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"  # its switch for rotating at all
        if not self._has_mamba:
            return settings
        mamba: Settings = {
            "attention.head_count_kv": self.key_value_heads_by_layer(),
            "ssm.conv_kernel": config.mamba_d_conv,
            "ssm.state_size": config.mamba_d_state,
            "ssm.group_count": config.mamba_n_groups,
            "ssm.time_step_rank": config.mamba_n_heads,
            "ssm.inner_size": config.mamba_expand * config.hidden_size,
        }
        return settings | mamba

    def placed(self, place: TensorMapping) -> TensorMapping:
        match place.role, place.suffix:
            case "ffn_gate" | "ffn_gate_shexp", _:
                return replace(place, second_role=place.role.replace("gate", "up"))
            case "ssm_conv1d", ".weight":
                return replace(place, file_shape=place.shape[::2])
            case "ssm_a" | "ssm_d", _:
                change = NEGATED_EXP if place.role == "ssm_a" else None
                return replace(place, file_shape=(*place.shape, 1), change=change)
        return super().placed(place)

    @property
    def _has_mamba(self) -> bool:
        return not all(self.key_value_heads_by_layer())
