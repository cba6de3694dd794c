"""Describes Llama, Mistral, Mixtral and SmolLM3 for GGUF."""

from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import QKV, Family


class Llama(Family):
    name = "llama"
    interleaves_rope = True
    rotary_kinds = (*Family.rotary_kinds, "llama3")
    biased_roles = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        """Returns the tensor of divisors that Llama 3's RoPE scaling applies to each frequency."""
        if self.rotary.get("rope_type") != "llama3":
            return {}
        plain = self.rotary["rope_theta"] ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        return {"rope_freqs.weight": plain / decoder.rotary_emb.inv_freq.float()}

    def opens_in_transformers(self) -> bool:
        has_biases = any(getattr(self.config, switch, False) for switch in ("attention_bias", "mlp_bias"))
        return self.config.model_type == "llama" and not has_biases


class SmolLm3(Family):
    name = "smollm3"
    own_settings = ("no_rope_layers", "no_rope_layer_interval")
    interleaves_rope = True

    def faults(self) -> dict[str, object]:
        rotates = [bool(flag) for flag in self.config.no_rope_layers[: self.config.num_hidden_layers]]
        is_odd = rotates != [count % 4 != 0 for count in range(1, len(rotates) + 1)]
        return super().faults() | {"layers without RoPE other than every fourth": is_odd}
