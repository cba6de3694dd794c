"""The shapes of public models, from their configs, with fewer blocks or experts where that changes nothing."""

from laptop_models import YARN


def _widths(hidden, mlp, blocks, heads, key_heads, vocabulary):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    }


_DELTA = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DELTA |= {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
}
_MAMBA = {"layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4, "mamba_n_heads": 48, "mamba_d_state": 128}
_GRANITE = {"num_local_experts": 16, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
_LATENT = {"n_routed_experts": 16, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
SHAPES = {
    "mistral 7B": ("mistral", _widths(4096, 14336, 32, 32, 8, 32000) | {"sliding_window": None}),
    "llama 8B": ("llama", _widths(4096, 14336, 32, 32, 8, 128256)),
    "smollm2 135M": ("llama", _widths(576, 1536, 30, 9, 3, 49152) | {"tie_word_embeddings": True}),
    "phi3 mini": ("phi3", _widths(3072, 8192, 32, 32, 32, 32064) | {"max_position_embeddings": 4096}),
    "gemma3 1B": ("gemma3_text", _widths(1152, 6912, 26, 4, 1, 262144) | {"sliding_window": 512}),
    "gemma4 E2B": (
        "gemma4_text",
        _widths(1536, 6144, 35, 8, 1, 262144)
        | {"num_kv_shared_layers": 20, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    ),
    "qwen3 30B": (
        "qwen3_moe",
        _widths(2048, 6144, 8, 32, 4, 151936) | {"head_dim": 128, "num_experts": 16, "norm_topk_prob": True},
    ),
    "qwen3.5 9B": ("qwen3_5_text", _widths(4096, 12288, 32, 16, 4, 248320) | _DELTA),
    "qwen3.5 35B": (
        "qwen3_5_moe_text",
        _widths(2048, 512, 4, 16, 2, 248320) | _DELTA | {"num_experts": 16, "moe_intermediate_size": 512},
    ),
    "gpt-oss 20B": (
        "gpt_oss",
        _widths(2880, 2880, 6, 64, 8, 201088)
        | {
            "num_local_experts": 8,
            "rope_parameters": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
        },
    ),
    "granite4 h-tiny": ("granitemoehybrid", _widths(1536, 512, 10, 12, 4, 100352) | _MAMBA | _GRANITE),
    "lfm2 1.2B": ("lfm2", _widths(2048, 12288, 16, 32, 8, 65536) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "deepseek v3": ("deepseek_v3", _widths(7168, 18432, 4, 128, 128, 129280) | _LATENT),
}
