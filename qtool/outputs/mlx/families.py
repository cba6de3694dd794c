"""Lists the architectures that mlx-lm computes as transformers does, and builds the config that it needs."""

import math
from typing import Any, NamedTuple

from qtool.common.errors import InputError
from qtool.model.structure.architecture import is_causal
from qtool.model.structure.decoder_settings import activation_of, full_attention_period, sliding_window
from qtool.model.structure.probing import DECODER_SETTINGS, setting_that_matters

_SCALED = ("default", "linear", "llama3", "yarn")
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow"),
    "longrope": ("long_factor", "short_factor", "partial_rotary_factor"),
    "proportional": ("partial_rotary_factor",),
}
"""The parameters that mlx-lm honours for each RoPE type, beside the type, the base and the original length."""
_BIASES = ("attention_bias", "mlp_bias")
_GEMMA = ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_MOE = ("num_local_experts", "num_experts", "num_experts_per_tok", "moe_intermediate_size")
_QWEN_MOE = (*_MOE, "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step")
_LFM2 = (
    *("norm_eps", "conv_bias", "conv_L_cache", "full_attn_idxs"),
    *("block_ff_dim", "block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"),
)
_GEMMA4 = (
    *("final_logit_softcapping", "per_layer_config", "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"),
    *("vocab_size_per_layer_input", "hidden_size_per_layer_input", "enable_moe_block", "top_k_experts"),
    *("num_experts", "moe_intermediate_size"),
)
_QWEN35 = (
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads"),
    *(
        "linear_num_value_heads",
        "shared_expert_intermediate_size",
        "attention_bias",
        "partial_rotary_factor",
        *_MOE,
    ),
)


class MlxFamily(NamedTuple):
    rope_types: tuple[str, ...] = ("default",)
    activation: str = "silu"
    has_windows: bool = False
    moe_module: str = "mlp"
    """mlx-lm's name for the MoE module that holds the router and the experts."""
    stack: str = "switch_mlp"
    own_settings: tuple[str, ...] = ()
    """The family's extra config keys that mlx-lm honours or that qtool checks. Any other key must have no effect."""
    has_any_head_width: bool = True
    """True if mlx-lm honours `head_dim`, and False if it divides the hidden size by the number of heads."""
    ties_its_head: bool | None = None
    """True if mlx-lm always ties lm_head to the embedding, False if it never does, None if it follows the config."""
    wrapper: str | None = None
    """The model type of a vision-language model whose text part mlx-lm runs."""
    is_always_wrapped: bool = False
    """True if mlx-lm nests the model under `language_model`, even for a checkpoint of the text model alone."""


FAMILIES = {
    "gemma2": MlxFamily(activation="gelu_pytorch_tanh", own_settings=_GEMMA, ties_its_head=True),
    "gemma3_text": MlxFamily(("default", "linear"), "gelu_pytorch_tanh", has_windows=True, own_settings=_GEMMA),
    "gemma4_text": MlxFamily(
        ("default", "proportional"),
        "gelu_pytorch_tanh",
        has_windows=True,
        stack="experts.switch_glu",
        own_settings=_GEMMA4,
        wrapper="gemma4",
    ),
    "gpt_oss": MlxFamily(
        ("default", "yarn"), has_windows=True, stack="experts", own_settings=_MOE, ties_its_head=False
    ),
    "granite": MlxFamily(_SCALED, own_settings=(*_BIASES, *_MULTIPLIERS), has_any_head_width=False),
    "lfm2": MlxFamily(own_settings=_LFM2, has_any_head_width=False, ties_its_head=True),
    "llama": MlxFamily(_SCALED, own_settings=_BIASES),
    "mistral": MlxFamily(_SCALED),
    "mixtral": MlxFamily(moe_module="block_sparse_moe", own_settings=_MOE, has_any_head_width=False),
    "phi3": MlxFamily(
        ("default", "longrope"),
        own_settings=("original_max_position_embeddings", "partial_rotary_factor"),
        has_any_head_width=False,
    ),
    "qwen2": MlxFamily(_SCALED, has_any_head_width=False),
    "qwen2_moe": MlxFamily(
        own_settings=(*_QWEN_MOE, "shared_expert_intermediate_size"), has_any_head_width=False, ties_its_head=False
    ),
    "qwen3": MlxFamily(_SCALED),
    "qwen3_5_moe_text": MlxFamily(_SCALED, own_settings=_QWEN35, wrapper="qwen3_5_moe", is_always_wrapped=True),
    "qwen3_5_text": MlxFamily(_SCALED, own_settings=_QWEN35, wrapper="qwen3_5", is_always_wrapped=True),
    "qwen3_moe": MlxFamily(own_settings=_QWEN_MOE),
    "smollm3": MlxFamily(_SCALED, own_settings=(*_BIASES, "no_rope_layers", "no_rope_layer_interval")),
}
_EXPLICIT_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "rms_norm_eps", "max_position_embeddings", "tie_word_embeddings", "num_experts"),
    *("attention_bias", "mlp_bias", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob", "sliding_window"),
    *("original_max_position_embeddings", "no_rope_layers"),
)
"""The config keys to write out explicitly, since mlx-lm needs them or has other defaults than transformers."""


def family_of(model: Any) -> MlxFamily:
    """Returns a model's mlx-lm family, or raises if mlx-lm would compute the model differently from transformers."""
    config = model.config.get_text_config()
    is_known = config.model_type in FAMILIES and (
        config is model.config or FAMILIES[config.model_type].wrapper == model.config.model_type
    )
    if not is_known or model.is_remote_code() or not is_causal(model):
        raise InputError(
            f"qtool cannot write {type(model).__name__} for mlx-lm. Use --format auto. MLX is for language models "
            f"of these model types: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[config.model_type]
    if fault := _fault(model, family):
        raise InputError(f"This model has {fault}, and mlx-lm's {config.model_type} does not. Use --format auto.")
    return family


def _fault(model: Any, family: MlxFamily) -> str | None:
    config = model.config.get_text_config()
    activation = activation_of(config) or family.activation
    is_gemma2, is_gemma3, is_qwen2_moe = (config.model_type == name for name in ("gemma2", "gemma3_text", "qwen2_moe"))
    usual_head_width = config.hidden_size // config.num_attention_heads
    has_own_head_width = (config.to_dict().get("head_dim") or usual_head_width) != usual_head_width
    is_tied = bool(model.all_tied_weights_keys)
    rotary = _rope_fault(config, family)
    faults = {
        f"the activation {activation}": activation != family.activation,
        str(rotary): rotary,
        "a head_dim of its own": has_own_head_width and not family.has_any_head_width,
        "an lm_head that is not tied to its embedding": family.ties_its_head is True and not is_tied,
        "an lm_head that is tied to its embedding": family.ties_its_head is False and is_tied,
        "norm_topk_prob = True": is_qwen2_moe and config.norm_topk_prob,
        "layers without experts": is_qwen2_moe and (config.mlp_only_layers or config.decoder_sparse_step != 1),
        "logits with no soft cap": is_gemma2 and not (config.attn_logit_softcapping and config.final_logit_softcapping),
        "a soft cap on its logits": is_gemma3 and config.final_logit_softcapping,
        "full attention at uneven intervals": (is_gemma3 or family.is_always_wrapped)
        and not full_attention_period(config),
        "heads of several widths in layers of one kind": config.model_type == "gemma4_text"
        and len(_heads_by_kind(config)) > len(set(config.layer_types)),
    }
    if fault := next((what for what, found in faults.items() if found), None):
        return fault
    key = setting_that_matters(config, (*DECODER_SETTINGS, *family.own_settings))
    return key and f"the setting {key} = {config.to_dict()[key]}"


def _rope_fault(config: Any, family: MlxFamily) -> str | None:
    rotary = {key: value for key, value in _rope(config).items() if value is not None}
    if (kind := rotary.get("rope_type", "default")) not in family.rope_types:
        return f"{kind} RoPE scaling"
    if config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default") != "default":
        return "RoPE scaling in its sliding layers"
    followed = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", *_ROPE_KEYS[kind]}
    followed |= {"mrope_section", "mrope_interleaved"}  # text has the same position in every section
    followed |= {"partial_rotary_factor"} if "partial_rotary_factor" in family.own_settings else set()
    fixed = {"truncate": True, "partial_rotary_factor": 1.0}
    if kind == "longrope":
        original = rotary["original_max_position_embeddings"]
        factor = config.max_position_embeddings / original
        fixed |= {"factor": factor, "attention_factor": math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))}
    odd = next((key for key in rotary if key not in followed and rotary[key] != fixed.get(key)), None)
    return odd and f"the RoPE setting {odd} = {rotary[odd]}"


def config_for_mlx(whole: Any) -> dict[str, Any]:
    config = whole.get_text_config()
    family = FAMILIES[config.model_type]
    added = _text_settings(config)
    if family.wrapper:  # mlx-lm's defaults for these are those of one size
        added = {key: value for key, value in config.to_dict().items() if key in family.own_settings} | added
    if config is not whole:
        # mlx-lm's Gemma 4 takes the vocabulary's size from the wrapper.
        tied = {"tie_word_embeddings": whole.tie_word_embeddings}
        return {"text_config": config.to_diff_dict() | added | tied, "vocab_size": config.vocab_size}
    if family.is_always_wrapped:  # transformers opens such a config as the text model too
        return {"model_type": family.wrapper, "text_config": config.to_diff_dict() | added}
    return added


def _heads_by_kind(config: Any) -> set[tuple[str, int, int]]:
    """Returns the distinct (layer type, head dimension, KV head count) triples of a model's layers."""
    layers = ((kind, config.per_layer_config[layer]) for layer, kind in enumerate(config.layer_types))
    return {(kind, own.head_dim, own.num_key_value_heads) for kind, own in layers}


def _text_settings(config: Any) -> dict[str, Any]:
    """Returns config entries for mlx-lm, most of whose models ignore `rope_parameters` and use a wrong RoPE base."""
    if config.model_type == "gemma4_text":
        _, width, heads = min(_heads_by_kind(config))  # full attention sorts first
        keys = (*_EXPLICIT_KEYS, "layer_types", "rope_parameters")
        kept = {key: value for key, value in config.to_dict().items() if key in keys}
        return kept | {"global_head_dim": width, "num_global_key_value_heads": heads}
    rotary = dict(_rope(config))
    added = {key: value for key in _EXPLICIT_KEYS if (value := getattr(config, key, None)) is not None}
    if FAMILIES[config.model_type].is_always_wrapped:
        whole_heads = {"partial_rotary_factor": 1.0}
        added |= {"full_attention_interval": full_attention_period(config), "rope_parameters": whole_heads | rotary}
    if "long_factor" in rotary:  # mlx-lm takes these at any length, and transformers only past the original one
        rotary["long_factor"] = rotary["short_factor"]
        added["rope_parameters"] = dict(rotary)
    added |= {key: rotary.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    if (kind := rotary.get("rope_type", "default")) != "default":
        added["rope_scaling"] = rotary | {"type": kind}
    if getattr(config, "rope_traditional", False):  # mlx-lm's own key, which transformers has passed over
        added["rope_traditional"] = False
    if config.model_type == "gemma3_text":
        added["rope_local_base_freq"] = config.rope_parameters["sliding_attention"]["rope_theta"]
        added["sliding_window_pattern"] = full_attention_period(config)
    if layer_types := getattr(config, "layer_types", None):  # mlx-lm's Llama would slide where transformers' does not
        added["layer_types"] = ["full_attention"] * len(layer_types) if config.model_type == "llama" else layer_types
    if config.model_type == "lfm2":
        added["block_dim"] = config.hidden_size
    return added


def longest_right_context(config: Any) -> int | None:
    """Returns the context past which mlx-lm is wrong for lack of a sliding window or LongRoPE's switch, or None."""
    config = config.get_text_config()
    rotary = _rope(config)
    window = None if FAMILIES[config.model_type].has_windows else sliding_window(config)
    has_two_sets_of_factors = rotary.get("long_factor") != rotary.get("short_factor")
    original = rotary["original_max_position_embeddings"] if has_two_sets_of_factors else None
    return min(filter(None, (window, original)), default=None)


def _rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)
