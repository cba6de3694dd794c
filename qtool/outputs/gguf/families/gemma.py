"""Describes Gemma 2 and Gemma 3 for GGUF."""

from dataclasses import replace
from typing import Any

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.tensor_mapping import PLUS_ONE, TensorMapping


class Gemma(Family):
    activation = "gelu_pytorch_tanh"
    has_sliding_window = True
    own_settings = (
        *("query_pre_attn_scalar", "use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"),
    )
    largest_depth: int
    """The layer count by which llama.cpp recognises the 27B model, whose queries it scales differently."""

    def faults(self) -> dict[str, object]:
        config = self.config
        is_largest = config.num_hidden_layers == self.largest_depth
        query_scalar = config.hidden_size // config.num_attention_heads if is_largest else self.head_width
        return super().faults() | {
            f"query_pre_attn_scalar = {config.query_pre_attn_scalar}": config.query_pre_attn_scalar != query_scalar,
            "full attention at uneven intervals": not self.period,
            "bidirectional attention": getattr(config, "use_bidirectional_attention", False),
        }

    def settings(self) -> Settings:
        caps = {key: getattr(self.config, key) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
        return super().settings() | {key: float(cap) for key, cap in caps.items() if cap}

    def adjusted(self, mapping: TensorMapping) -> TensorMapping:
        return replace(mapping, change=PLUS_ONE) if mapping.role.endswith("norm") else mapping


class Gemma2(Gemma):
    name = "gemma2"
    largest_depth = 46

    def faults(self) -> dict[str, object]:
        is_capped = self.config.attn_logit_softcapping and self.config.final_logit_softcapping
        return super().faults() | {"logits with no soft cap": not is_capped}


class Gemma3(Gemma):
    name = "gemma3"
    largest_depth = 62

    @property
    def rotary(self) -> dict[str, Any]:
        return self.config.rope_parameters["full_attention"]

    def faults(self) -> dict[str, object]:
        is_scaled = self.config.rope_parameters["sliding_attention"].get("rope_type", "default") != "default"
        return super().faults() | {"RoPE scaling in its sliding-window layers": is_scaled}

    def settings(self) -> Settings:
        local_base = self.config.rope_parameters["sliding_attention"]["rope_theta"]
        return super().settings() | {"rope.freq_base_swa": float(local_base)}
