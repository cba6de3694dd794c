"""Derives from any architecture's config the values that llama.cpp's converter may write for each GGUF setting."""

import math
from typing import Any

from gguf import ExpertGatingFuncType

from qtool.model.structure.decoder_settings import full_attention_period
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.rotary import rotary_settings

Accepted = dict[str, list[Any]]
"""The acceptable values of each GGUF setting, by its key without the architecture prefix. The usual one is first."""

_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size n_inner",
    "attention.head_count": "num_attention_heads num_attention_heads_per_layer",
    "attention.head_count_kv": "num_key_value_heads swa_num_key_value_heads num_kv_heads kv_n_heads",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "attention.value_length_mla": "v_head_dim",
    "attention.indexer.head_count": "index_n_heads indexer_n_heads",
    "attention.indexer.key_length": "index_head_dim indexer_head_dim",
    "attention.indexer.top_k": "index_topk indexer_budget",
    "altup.active_idx": "altup_active_idx",
    "altup.num_inputs": "altup_num_inputs",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale logits_scaling",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_top_k moe_topk",
    "expert_shared_count": "n_shared_experts num_shared_experts moe_num_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob route_norm",
    "expert_weights_scale": "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers moe_layer_start_index",
    "interleave_moe_layer_step": "interleave_moe_layer_step moe_layer_interval",
    "hyper_connection.count": "hc_count hc_mult",
    "hyper_connection.low_rank": "hc_lowrank",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "ssm.state_size": "ssm_state_size mamba_d_state state_size linear_key_head_dim",
}
"""The keys that configs use for each GGUF setting. An unlisted setting is looked up under its own name."""
_EPSILON_KEYS = "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon norm_epsilon"
_GATING_KEYS = "scoring_func score_func score_function expert_selection_fn"
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")


class ConfigView:
    """A flat view of a text model's config, which includes its aliases, its sub-configs and its RoPE parameters."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.config = skeleton.model.config.get_text_config()
        own = self.config.to_dict()
        stated = own.get("rope_parameters") or {}
        rotary = stated.get("full_attention") or stated.get("sliding_attention") or stated
        self.rotary: dict[str, Any] = {key: value for key, value in rotary.items() if value is not None}
        self.sliding_rotary: dict[str, Any] = stated.get("sliding_attention") or {}
        aliases = {alias: own.get(name) for alias, name in self.config.attribute_map.items()}
        self._flat = {**own.get("attn_config", {}), **own.get("ffn_config", {}), **own, **aliases, **self.rotary}

    def values(self, names: str) -> list[Any]:
        """Returns the config's values for these space-separated keys, skipping any that is not set."""
        return [self._flat[name] for name in names.split() if self._flat.get(name) is not None]

    def first(self, names: str) -> Any:
        return next(iter(self.values(names)), None)

    def under_its_own_name(self, setting: str) -> list[Any]:
        return self.values(setting.rpartition(".")[2])


def accepted_settings(view: ConfigView, skeleton: Skeleton) -> Accepted:
    accepted = {key: view.values(names) for key, names in _CONFIG_KEYS.items()}
    for derived in (_attention(view), _layer_kinds(view), _rotary(view, skeleton), _experts(view)):
        for key, values in derived.items():
            accepted[key] = [*accepted.get(key, ()), *values]
    accepted |= dict.fromkeys(_EPSILONS, view.values(_EPSILON_KEYS) or _epsilons_of_norms(skeleton))
    return {key: values for key, values in accepted.items() if values}


def _attention(view: ConfigView) -> Accepted:
    heads = view.first("num_attention_heads")
    if not isinstance(heads, int):
        return {"attention.head_count": [] if heads else [0]}
    key_widths = view.values("head_dim attention_head_dim d_kv") or [view.first("hidden_size") // heads]
    value_widths = view.values("v_head_dim") or key_widths
    accepted: Accepted = {"attention.head_count_kv": [1] if view.first("multi_query") else []}
    if not view.values(_CONFIG_KEYS["attention.head_count_kv"]):
        accepted["attention.head_count_kv"].append(heads)
    if latent := view.first("kv_lora_rank"):
        rotated = view.first("qk_rope_head_dim")
        expanded = view.first("qk_nope_head_dim") + rotated
        key_widths = [latent + rotated, expanded]
        value_widths = [latent, *value_widths]
        accepted = {"attention.head_count_kv": [1], "attention.key_length_mla": [expanded]}
    return accepted | {"attention.key_length": key_widths, "attention.value_length": value_widths}


def _layer_kinds(view: ConfigView) -> Accepted:
    kinds = view.first("layer_types") or []
    windows = view.values("sliding_window attention_chunk_size")
    is_sliding = [kind in ("sliding_attention", "chunked_attention") for kind in kinds]
    period = full_attention_period(view.config) if kinds else None
    accepted: Accepted = {
        "attention.sliding_window": windows if windows and any(is_sliding or [True]) else [0, *windows]
    }
    if kinds:
        accepted["attention.sliding_window_pattern"] = [is_sliding, period]
        accepted["attention.recurrent_layers"] = [[kind == "linear_attention" for kind in kinds]]
        accepted["full_attention_interval"] = [period, *view.values("full_attention_interval")]
    if rotates := view.first("no_rope_layers"):
        accepted["attention.rope_pattern"] = [[bool(flag) for flag in rotates]]
    return accepted


def _rotary(view: ConfigView, skeleton: Skeleton) -> Accepted:
    rotary = view.rotary
    if "rope_theta" not in rotary:
        return {"rope.dimension_count": view.values("rotary_dim")}
    context = view.first("max_position_embeddings") or 1
    widths = [2 * len(frequencies) for frequencies in rotary_frequencies(skeleton).values()]
    accepted: Accepted = {key: [value] for key, value in rotary_settings(rotary, 0, context).items()}
    accepted["rope.dimension_count"] = widths[:1]
    head_width = view.first("head_dim") or 0
    accepted["rope.dimension_count_swa"] = [int(head_width * view.sliding_rotary.get("partial_rotary_factor", 1))]
    accepted["rope.freq_base_swa"] = [float(view.sliding_rotary.get("rope_theta", rotary["rope_theta"]))]
    accepted.setdefault("rope.scaling.original_context_length", view.values("original_max_position_embeddings"))
    accepted.setdefault("rope.scaling.type", ["none", "linear", "longrope"])
    accepted.setdefault("rope.scaling.factor", [1.0, 0.0])
    accepted.setdefault("rope.scaling.attn_factor", [1.0])
    if sections := rotary.get("mrope_section"):
        accepted["rope.dimension_sections"] = [[*sections, 0][:4]]
    if rotary.get("rope_type") == "yarn" and (multiplier := rotary.get("mscale_all_dim")):
        accepted["rope.scaling.yarn_log_multiplier"] = [0.1 * multiplier, multiplier]
    if (alpha := rotary.get("alpha")) and widths:  # Hunyuan's converter folds it into the base
        accepted["rope.freq_base"].insert(0, rotary["rope_theta"] * math.pow(alpha, widths[0] / (widths[0] - 2)))
    return accepted


def _experts(view: ConfigView) -> Accepted:
    functions = ExpertGatingFuncType.__members__
    named = [str(name).upper() for name in view.values(_GATING_KEYS)]
    accepted: Accepted = {"expert_gating_func": [int(functions[name]) for name in named if name in functions]}
    if kinds := view.first("mlp_layer_types"):
        accepted["leading_dense_block_count"] = [[*(kind == "dense" for kind in kinds), False].index(False)]
    return accepted


def rotary_frequencies(skeleton: Skeleton) -> dict[str, Any]:
    """Returns the decoder's RoPE inverse-frequency buffers by name, with that of the sliding-window layers last."""
    decoder = skeleton.model.get_decoder() if skeleton.continues_text else skeleton.model
    buffers = decoder.named_buffers()
    found = {name: buffer for name, buffer in buffers if name.endswith("inv_freq") and "original" not in name}
    return dict(sorted(found.items(), key=lambda item: "sliding" in item[0]))


def _epsilons_of_norms(skeleton: Skeleton) -> list[float]:
    """Returns the epsilons of the model's norm layers, for a config that states none."""
    norms = (module for module in skeleton.model.modules() if "Norm" in type(module).__name__)
    stated = (vars(norm).get(name) for norm in norms for name in ("eps", "variance_epsilon"))
    return list(dict.fromkeys(epsilon for epsilon in stated if epsilon))
