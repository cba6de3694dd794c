"""A transformers model in llama.cpp's terms: its settings, its tensors' names, and the order of their rows."""

from collections.abc import Iterable
from typing import Any

import gguf
import torch
from torch import Tensor

from qtool.common.errors import InputError

_FAMILIES = {
    "LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "MistralForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "Qwen2ForCausalLM": gguf.MODEL_ARCH.QWEN2,
    "Qwen3ForCausalLM": gguf.MODEL_ARCH.QWEN3,
}
_ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
}
_ALWAYS_KNOWN = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}


def family(model: Any) -> str:
    """llama.cpp's name for the architecture. A model that it would compute differently is refused."""
    if type(model).__name__ not in _FAMILIES or model.is_remote_code():
        raise InputError(
            f"qtool writes GGUF for dense Llama, Mistral, Qwen2 and Qwen3 language models, not {type(model).__name__}. "
            "Use --format auto."
        )
    name, config = gguf.MODEL_ARCH_NAMES[_FAMILIES[type(model).__name__]], model.config
    rope = {key: value for key, value in config.rope_parameters.items() if value is not None}
    kind, attention_width = rope.get("rope_type", "default"), _head_width(config) * config.num_attention_heads
    faults = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{kind} rotary scaling": kind not in _ROPE_SETTINGS or (kind == "llama3" and name != "llama"),
        "these rotary settings": set(rope) - _ALWAYS_KNOWN - _ROPE_SETTINGS.get(kind, set()),
        "biases in attention": name == "qwen3" and config.attention_bias,
        "a head width of its own": name == "qwen2" and attention_width != config.hidden_size,
    }
    if fault := next((what for what, found in faults.items() if found), None):
        raise InputError(f"This model has {fault}, and llama.cpp's {name} does not. Use --format auto.")
    return name


def tensor_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    names = gguf.get_tensor_name_map(_FAMILIES[type(model).__name__], model.config.num_hidden_layers)
    return {key: str(names.get_name(key, try_suffixes=(".weight", ".bias"))) for key in keys}


def add_settings(writer: gguf.GGUFWriter, config: Any) -> list[str]:
    """Returns cautions."""
    rope, width, context = config.rope_parameters, _head_width(config), config.max_position_embeddings
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = slides and getattr(config, "sliding_window", None)
    writer.add_context_length(min(context, window or context))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings") or context)
    if window and window < context:
        return [f"llama.cpp has no sliding window for this model, so the file gives its context as {window} tokens."]
    return []


def frequency_divisors(model: Any) -> Tensor | None:
    """What Llama 3 divides each rotary frequency by. llama.cpp takes these as a tensor."""
    rope, width = model.config.rope_parameters, _head_width(model.config)
    if rope.get("rope_type") != "llama3":
        return None
    return rope["rope_theta"] ** -(torch.arange(0, width, 2) / width) / model.model.rotary_emb.inv_freq.float()


def row_order(architecture: str, name: str, rows: int, head_width: int) -> Tensor | None:
    """transformers rotates a head's first half against its second. llama.cpp's Llama rotates neighbouring rows."""
    if architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return None
    return torch.arange(rows).view(-1, 2, head_width // 2).mT.flatten()


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
