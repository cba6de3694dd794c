"""gpt-oss."""

from typing import Any

from qtool.outputs.gguf.families.family import QKV, Family, Settings

_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


class GptOss(Family):
    name = "gpt-oss"
    has_windows = True
    own_settings = tuple(_SWIGLU)
    biased_roles = (*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

    @property
    def roles(self) -> dict[str, str]:
        return {"self_attn.sinks": "attn_sinks.weight"}

    @property
    def rotary(self) -> dict[str, Any]:
        return {key: value for key, value in super().rotary.items() if key != "truncate"}

    def faults(self) -> dict[str, object]:
        own = {f"another {key}": getattr(self.config, key, usual) != usual for key, usual in _SWIGLU.items()}
        own["attention without biases"] = not self.config.attention_bias
        own["a head that is tied to its embedding"] = self.config.tie_word_embeddings
        return super().faults() | own | {"full attention at uneven intervals": not self.period}

    def settings(self) -> Settings:
        own: Settings = {
            "attention.sliding_window": self.config.sliding_window,
            "attention.sliding_window_pattern": self.period,
            "expert_feed_forward_length": self.config.intermediate_size,
        }
        return super().settings() | own

    def config_changes(self) -> dict[str, Any]:
        """No key of a file stops llama.cpp from rounding the ends of YaRN's ramp."""
        if self.config.rope_parameters.get("truncate", True):
            return {}
        return dict.fromkeys(("rope_parameters", "rope_scaling"), self.config.rope_parameters | {"truncate": True})

    def cautions(self) -> list[str]:
        rounds = "llama.cpp rounds the ends of YaRN's ramp, and this model does not. The grade counts that in."
        return [rounds] if self.config_changes() else []
