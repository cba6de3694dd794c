"""A tiny config for any architecture, made by shrinking its default one by the names of its settings."""

import torch
import transformers

_SIZES = {
    512: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    128: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        max_position_embeddings n_positions max_seq_len max_target_positions attention_hidden_size lru_width d_embed
        input_embedding_size output_embedding_size moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size
        original_max_position_embeddings mm_embed_dim out_hidden_size text_hidden_size""",
    256: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size mamba_d_ssm feed_forward_size prefix_dense_intermediate_size
        mlp_intermediate_size first_dense_intermediate_size""",
    64: "q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input laurel_rank mamba_d_head mamba_head_dim",
    32: """head_dim v_head_dim global_head_dim swa_head_dim swa_v_head_dim kv_channels d_head d_kv dim_head qk_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim time_step_rank mamba_dt_rank""",
    16: """qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size
        chunk_size""",
    8: "sliding_window attention_chunk_size window_size attention_window_size index_topk",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads
        num_local_experts num_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads
        num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts o_groups zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers bos_token_id eos_token_id pad_token_id decoder_start_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_blocks",
    "num_decoder_layers",
    "num_encoder_layers",
]
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_MULTI_HEAD = {"num_key_value_heads": 4}
_REQUIRED = {"head_dim": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
"""Some default configs leave these empty, although their models need them."""
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 64, "budget": 8, "compress_ratio": 2}
_SHARED_BLOCKS = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ADJUSTMENTS = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    },
    "dots3_note_text": {"head_dim": 32},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "zamba": _SHARED_BLOCKS | {"attention_head_dim": 64, "attention_hidden_size": 256},
    "bailing_hybrid": {"num_expert_group": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"moe_layers": [0, 1]},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "axial_pos_embds_dim": [64, 64]},
    "xmod": {"default_language": "en_XX"},
    "zamba2": _SHARED_BLOCKS,
    "zaya": {"num_experts_per_tok": 1},
}
"""Settings that must agree with the sizes above in ways that their names do not show."""


def tiny_config(model_type, positions=None):
    default = transformers.CONFIG_MAPPING[model_type]()
    settings = _shrunk(default.to_dict()) | _ADJUSTMENTS.get(model_type, {})
    if settings.get("text_config"):
        settings["text_config"] |= _ADJUSTMENTS.get(f"{model_type}_text", {})
    for part in (settings, settings.get("text_config") or {}) if positions else ():
        part |= {name: positions for name in _POSITIONS if name in part}
    for name in ("_name_or_path", "output_attentions"):  # which DBRX refuses in older transformers
        settings.get("ffn_config", {}).pop(name, None)
    if hasattr(default, "is_decoder"):
        settings["is_decoder"] = True
    return type(default).from_dict(settings)


def _shrunk(settings):
    depth = next((settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)), None)
    by_layer = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth > 2}
    # One layer of each kind, and two at least.
    kinds = list(zip(*(value for name, value in by_layer.items() if "type" in name or "rope" in name), strict=True))
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:4]
    kept = sorted(firsts) if len(firsts) > 1 else [0, 1]
    small = {}
    for name, value in settings.items():
        if value is None:
            value = _REQUIRED.get(name)
        elif name == "per_layer_config":
            changes = {int(index): _shrunk(each) for index, each in value.items()}
            value = {place: changes[index] for place, index in enumerate(kept) if index in changes}
        elif name in by_layer:
            value = [_SMALL.get(name, value[index]) for index in kept]
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            value = _shrunk(value)
        elif name in _DEPTHS and isinstance(value, int):
            value = len(kept)
        elif name in _SMALL and not isinstance(value, bool):
            value = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= 512:
            value = 511
        small[name] = value
    if small.get("kv_lora_rank"):
        small |= _MULTI_HEAD | ({"head_dim": 16} if "head_dim" in small else {})
    return small


@torch.no_grad()
def tiny_model(model_type, positions=None):
    """Drawn so that a wrong scaling shows: norms and biases random, and a few channels large."""
    config = tiny_config(model_type, positions)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 40_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.dim() == 1 or not parameter.any()):
            parameter.add_(
                torch.randn_like(parameter) * (0.3 if name.endswith("weight") and parameter.dim() == 1 else 0.02)
            )
    table = model.get_input_embeddings()
    if isinstance(table, torch.nn.Embedding):
        table.weight[:, [3, 40]] *= 10
    return model
