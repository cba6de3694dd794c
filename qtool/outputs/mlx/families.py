"""The models that mlx-lm computes as transformers does, and what it needs to be told about each."""

from typing import Any, NamedTuple

from qtool.common.errors import InputError
from qtool.model.architecture import is_causal
from qtool.model.attention_windows import full_attention_period, sliding_window

_SCALED = ("default", "linear", "llama3", "yarn")


class Family(NamedTuple):
    rotary_kinds: tuple[str, ...] = ("default",)
    activation: str = "silu"
    has_windows: bool = False
    mixture: str = "mlp"
    """Its name for the module that holds the router and the experts."""
    stack: str = "switch_mlp"


FAMILIES = {
    "gemma2": Family(activation="gelu_pytorch_tanh"),
    "gemma3_text": Family(("default", "linear"), "gelu_pytorch_tanh", has_windows=True),
    "gpt_oss": Family(("default", "yarn"), has_windows=True, stack="experts"),
    "granite": Family(_SCALED),
    "lfm2": Family(),
    "llama": Family(_SCALED),
    "mistral": Family(_SCALED),
    "mixtral": Family(mixture="block_sparse_moe"),
    "phi3": Family(("default", "longrope")),
    "qwen2": Family(_SCALED),
    "qwen2_moe": Family(),
    "qwen3": Family(_SCALED),
    "qwen3_moe": Family(),
    "smollm3": Family(_SCALED),
}
_SPELT_OUT = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "rms_norm_eps", "max_position_embeddings", "tie_word_embeddings", "num_experts"),
    *("attention_bias", "mlp_bias", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob", "sliding_window"),
)
"""Where a config leaves these out, mlx-lm fails, or has other defaults than transformers."""


def family_of(model: Any) -> Family:
    """A model that mlx-lm would compute differently is refused."""
    config = model.config
    if config.model_type not in FAMILIES or model.is_remote_code() or not is_causal(model):
        raise InputError(
            f"qtool cannot write {type(model).__name__} for mlx-lm. Use --format auto. MLX is for language models "
            f"of these model types: {', '.join(FAMILIES)}."
        )
    family, kind = FAMILIES[config.model_type], _rotary(config).get("rope_type", "default")
    activation = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", family.activation)
    is_gemma3, is_qwen2_moe = (config.model_type == name for name in ("gemma3_text", "qwen2_moe"))
    faults = {
        f"the activation {activation}": activation != family.activation,
        f"{kind} rotary scaling": kind not in family.rotary_kinds,
        "a YaRN attention_factor of its own": kind == "yarn" and _rotary(config).get("attention_factor"),
        "norm_topk_prob = True": is_qwen2_moe and config.norm_topk_prob,
        "layers without experts": is_qwen2_moe and (config.mlp_only_layers or config.decoder_sparse_step != 1),
        "a soft cap on its logits": is_gemma3 and config.final_logit_softcapping,
        "full attention at uneven intervals": is_gemma3 and full_attention_period(config) is None,
    }
    if fault := next((what for what, found in faults.items() if found), None):
        raise InputError(f"This model has {fault}, and mlx-lm's {config.model_type} does not. Use --format auto.")
    return family


def config_for_mlx(config: Any) -> dict[str, Any]:
    """Most of mlx-lm's models ignore `rope_parameters`, and would run with a wrong rotary base in silence."""
    rotary = dict(_rotary(config))
    added = {key: value for key in _SPELT_OUT if (value := getattr(config, key, None)) is not None}
    added |= {key: rotary.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    if (kind := rotary.get("rope_type", "default")) != "default":
        added["rope_scaling"] = rotary | {"type": kind}
    if config.model_type == "gemma3_text":
        added["rope_local_base_freq"] = config.rope_parameters["sliding_attention"]["rope_theta"]
        added["sliding_window_pattern"] = full_attention_period(config)
    if config.model_type == "lfm2":
        added["block_dim"] = config.hidden_size
    return added


def lost_window(config: Any) -> int | None:
    return None if FAMILIES[config.model_type].has_windows else sliding_window(config)


def _rotary(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)
