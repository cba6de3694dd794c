"""Describes gpt-oss for GGUF."""

from typing import Any, ClassVar

from qtool.outputs.gguf.families.family import QKV, Family, Settings
from qtool.outputs.gguf.rotary import rope_override

_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


class GptOss(Family):
    name = "gpt-oss"
    has_sliding_window = True
    own_settings = tuple(_SWIGLU)
    biased_roles = (*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    roles: ClassVar = {"self_attn.sinks": "attn_sinks.weight"}
    own_rope_keys = ("truncate",)

    def faults(self) -> dict[str, object]:
        own = {f"a non-default {key}": getattr(self.config, key, usual) != usual for key, usual in _SWIGLU.items()}
        own["attention without biases"] = not self.config.attention_bias
        own["an LM head that is tied to its embedding"] = self.config.tie_word_embeddings
        return super().faults() | own | {"full attention at uneven intervals": not self.period}

    def settings(self) -> Settings:
        return super().settings() | {"expert_feed_forward_length": self.config.intermediate_size}

    def config_changes(self) -> dict[str, Any]:
        # No GGUF setting stops llama.cpp from rounding the ends of YaRN's ramp.
        return {} if self.config.rope_parameters.get("truncate", True) else rope_override(self.config, truncate=True)

    def cautions(self) -> list[str]:
        rounds = "llama.cpp rounds the ends of YaRN's ramp, and this model does not. The grade includes that effect."
        return [rounds] if self.config_changes() else []
