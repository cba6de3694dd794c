"""Small models of families that reach llama.cpp through a template."""

import copy

import torch
from laptop_models import QWEN35, THETA
from small_models import DENSE, build

_PLAIN = DENSE | {"rope_parameters": THETA}
_ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1}
FAMILIES = {
    "apertus": _PLAIN,
    "arcee": _PLAIN,
    "bloom": {},
    "cohere2": _PLAIN | {"num_hidden_layers": 4, "sliding_window": 8, "rotary_pct": 1.0},
    "deepseek_v2": _PLAIN | _ROUTED | _LATENT | {"q_lora_rank": 64},
    "deepseek_v3": _PLAIN | _ROUTED | _LATENT | {"q_lora_rank": 64},
    "ernie4_5_moe": _PLAIN | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    "exaone4": _PLAIN | {"sliding_window": None, "sliding_window_pattern": None, "layer_types": ["full_attention"] * 2},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_h1": _PLAIN | _MAMBA | {"mamba_d_ssm": 256, "head_dim": 32},
    "glm4": _PLAIN | {"head_dim": 32, "rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "glm4_moe": _PLAIN | _ROUTED | {"head_dim": 32, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "gpt2": {"n_ctx": 128},
    "gpt_neox": {"intermediate_size": 256},
    "jamba": DENSE | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba": {},
    "nemotron": _PLAIN | {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "olmo2": _PLAIN,
    "olmoe": _PLAIN | {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "phi": {"intermediate_size": 512, "num_key_value_heads": 4},
    "qwen3_5_text": DENSE | QWEN35,
    "qwen3_next": _PLAIN
    | {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "seed_oss": _PLAIN | {"head_dim": 32},
    "stablelm": DENSE,
    "starcoder2": _PLAIN,
}


@torch.no_grad()
def template_model(name, **changes):
    """Attention is made to matter, and with it the order of rows."""
    model = build(name, **copy.deepcopy(FAMILIES[name] | changes))
    for key, parameter in model.named_parameters():
        if parameter.dim() > 1 and any(part in key for part in ("attn.", "attention.", ".experts.")):
            parameter.mul_(3)
    return model
