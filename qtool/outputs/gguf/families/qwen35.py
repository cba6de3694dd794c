"""Qwen3.5, in which most layers have linear attention."""

import re
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import DRAFT_ROLES, Family, Settings
from qtool.outputs.gguf.families.qwen import QwenMixture
from qtool.outputs.gguf.rotary import rotary_sections
from qtool.outputs.gguf.tensor_mapping import NEGATED_EXP, PLUS_ONE, TensorMapping, transposed_order

_USUAL_SECTIONS = [11, 11, 10]
_OF_THE_DRAFT_LAYER = re.compile(r"(?:model\.)?mtp\.(?:layers\.(?P<layer>\d+)\.(?P<inner>.+)|(?P<part>\w+)\.weight)")
_DRAFT_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


class Qwen35(Family):
    name = "qwen35"
    biased_roles = ("ssm_dt",)
    own_settings: ClassVar[tuple[str, ...]] = (
        *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
        *("linear_num_key_heads", "linear_num_value_heads"),
    )

    @property
    def roles(self) -> dict[str, str]:
        return {"linear_attn.dt_bias": "ssm_dt.bias", **DRAFT_ROLES}

    def draft_key(self, stored_name: str) -> str | None:
        if not (found := _OF_THE_DRAFT_LAYER.fullmatch(stored_name)):
            return None
        inner = found["inner"] or f"{_DRAFT_PARTS.get(found['part'], found['part'])}.weight"
        return f"model.layers.{self.config.num_hidden_layers + int(found['layer'] or 0)}.{inner}"

    def faults(self) -> dict[str, object]:
        config = self.config
        own = {
            "full attention at uneven intervals": not self.period,
            "linear attention whose keys and values differ in width": config.linear_key_head_dim
            != config.linear_value_head_dim,
        }
        return super().faults() | own

    def settings(self) -> Settings:
        config = self.config
        own: Settings = {
            "rope.dimension_sections": rotary_sections(self.rotary, self.head_width, _USUAL_SECTIONS),
            "full_attention_interval": self.period,
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
        return super().settings() | own

    def placed(self, place: TensorMapping) -> TensorMapping:
        place = super().placed(place)
        width = self.config.linear_value_head_dim
        match place.role:
            case "attn_qkv" | "attn_gate":
                return replace(place, row_order=self._tiled(place.shape[0], width))
            case "ssm_conv1d":
                return replace(place, row_order=self._tiled(place.shape[0], width), file_shape=place.shape[::2])
            case "ssm_alpha" | "ssm_beta" | "ssm_dt":
                return replace(place, row_order=self._tiled(place.shape[0], 1))
            case "ssm_a":
                return replace(place, row_order=self._tiled(place.shape[0], 1), change=NEGATED_EXP)
            case "ssm_out":
                return replace(place, column_order=self._tiled(place.shape[1], width))
        return replace(place, change=PLUS_ONE) if place.role.endswith("norm") and place.role != "ssm_norm" else place

    def _tiled(self, count: int, width: int) -> Tensor | None:
        """The value heads end these places. transformers groups them by key head, and llama.cpp deals them out."""
        keys = self.config.linear_num_key_heads
        values = self.config.linear_num_value_heads
        if keys == values:
            return None
        first = count - values * width
        return torch.cat([torch.arange(first), first + transposed_order(values * width, keys, values // keys, width)])


class Qwen35Moe(Qwen35, QwenMixture):
    name = "qwen35moe"
    own_settings = (*Qwen35.own_settings, *QwenMixture.own_settings)
