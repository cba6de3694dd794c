"""A small model of each family that llama.cpp or mlx-lm runs, with no setting at its default."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from small_models import DENSE, build, save

THETA = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_PLAIN = DENSE | {"rope_parameters": THETA}
_MIXTURE = _PLAIN | {"num_experts_per_tok": 2}
_QWEN_MIXTURE = _MIXTURE | {"num_experts": 4, "moe_intermediate_size": 64}
_GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE4 = _PLAIN | _GRANITE | {"shared_intermediate_size": 192, "num_local_experts": 0, "num_experts_per_tok": 0}
_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16}
QWEN35 = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": THETA | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_LONG = {"rope_type": "longrope", "short_factor": [1.0 + i / 4 for i in range(12)], "partial_rotary_factor": 0.75}
_GEMMA4 = DENSE | {"head_dim": 32, "global_head_dim": 64, "sliding_window": 8, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": 0}
_ROUTED = _MIXTURE | {"n_routed_experts": 8, "n_shared_experts": 2, "moe_intermediate_size": 64}
_ROUTED |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
_LATENT = {
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "num_key_value_heads": 4,
}

FAMILIES = {
    "llama": ("llama", _PLAIN),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}),
    "mistral": ("mistral", _PLAIN | {"head_dim": 64}),
    "mixtral": ("mixtral", _MIXTURE | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _PLAIN | {"rope_parameters": THETA | {"rope_type": "linear", "factor": 4.0}}),
    "qwen3": ("qwen3", {"head_dim": 64, "rope_parameters": YARN | {"beta_fast": 32, "beta_slow": 1}}),
    "qwen2_moe": ("qwen2_moe", _QWEN_MIXTURE | {"shared_expert_intermediate_size": 96}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MIXTURE | {"norm_topk_prob": True, "head_dim": 64}),
    "qwen3.5": ("qwen3_5_text", DENSE | QWEN35),
    "qwen3.5_moe": ("qwen3_5_moe_text", _QWEN_MIXTURE | QWEN35 | {"shared_expert_intermediate_size": 96}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
                "sliding_attention": THETA,
            },
        },
    ),
    "phi3": ("phi3", {"rope_parameters": THETA}),
    "phi3_long": (
        "phi3",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": THETA | _LONG | {"long_factor": _LONG["short_factor"]},
        },
    ),
    "granite": ("granite", _PLAIN | _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite_moe": ("granitemoe", _MIXTURE | _GRANITE | {"num_local_experts": 4}),
    "granite4": ("granitemoehybrid", _GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
    "granite4_hybrid": ("granitemoehybrid", _GRANITE4 | _MAMBA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "glm4_moe": (
        "glm4_moe",
        _ROUTED
        | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True}
        | {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _ROUTED | _LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek_v3": (
        "deepseek_v3",
        _ROUTED | _LATENT | {"q_lora_rank": 96, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "lfm2": ("lfm2", _PLAIN | {"layer_types": ["conv", "full_attention"], "intermediate_size": 512}),
    "smollm3": ("smollm3", _PLAIN | {"num_hidden_layers": 4}),
    "gpt_oss": (
        "gpt_oss",
        _MIXTURE | {"num_local_experts": 4, "head_dim": 32, "sliding_window": 8, "rope_parameters": YARN},
    ),
}


@torch.no_grad()
def family_model(name, **changes):
    """Attention is made to matter, and with it the order of rows."""
    model_type, settings = FAMILIES[name]
    model = build(model_type, **copy.deepcopy(settings | changes))
    if "attn_logit_softcapping" in settings:  # the default attention of transformers 5.17 leaves the cap out
        model.set_attn_implementation("eager")
    for key, parameter in model.named_parameters():
        is_mixer = any(part in key for part in (".self_attn.", ".linear_attn.", ".conv.", ".experts."))
        if key.endswith("_bias") and parameter.dim() == 2:
            parameter.normal_(std=0.05)
        elif is_mixer and parameter.dim() > 1:
            parameter.mul_(3)
        elif model_type == "gemma4_text" and "q_norm" in key:  # its attention has no scale but this
            parameter.mul_(0.3)
    for key, buffer in model.named_buffers():
        if key.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.add_(torch.randn_like(buffer) * 0.1)
    return model


def with_an_mtp_layer(family, folder):
    """Saves a model with an MTP layer: a copy of the last block, with what joins it to the model."""
    model = family_model(family)
    tensors = load_file(file := save(model, folder) / "model.safetensors")
    is_qwen = family.startswith("qwen")
    home = "mtp.layers.0." if is_qwen else "model.layers.2."
    joins = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    joins = joins if is_qwen else [home + part for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    tensors |= {
        home + name.partition("layers.1.")[2]: value.clone() for name, value in tensors.items() if "layers.1." in name
    }
    tensors |= {f"{name}.weight": torch.randn(128) * 0.1 for name in joins} | {
        f"{joins[0]}.weight": torch.randn(128, 256) / 16
    }
    save_file(tensors, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"mtp_num_hidden_layers": 1} if is_qwen else {})))
    return model, tensors[f"{joins[1]}.weight"] + is_qwen
