"""Tests whether a config setting changes a model's output, by running a tiny random model with it and without."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import raise_if_out_of_memory

_HARMLESS = {
    "architectures", "model_type", "transformers_version", "dtype", "torch_dtype", "auto_map", "id2label", "label2id",
    "bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "initializer_range", "attention_dropout",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "chunk_size_feed_forward",
}  # fmt: skip
DECODER_SETTINGS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters", "tie_word_embeddings", "hidden_act",
    "hidden_activation", "layer_types", "sliding_window", "use_sliding_window", "max_window_layers",
)  # fmt: skip
"""The config keys that every converter of a decoder, for any inference engine, must carry over or check."""
_TINY_SIZES = {
    "vocab_size": 64, "intermediate_size": 32, "block_ff_dim": 32, "moe_intermediate_size": 32,
    "shared_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4, "num_local_experts": 4,
    "num_experts_per_tok": 2, "mamba_d_state": 16, "mamba_chunk_size": 8, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "top_k_experts": 2,
    "vocab_size_per_layer_input": 64,
}  # fmt: skip
_AT_MOST = {"first_k_dense_replace": 1, "num_kv_shared_layers": 0}
_BY_LAYER = ("layer_types", "no_rope_layers", "mlp_layer_types")
_TOKENS = 24


def setting_that_matters(config: Any, accounted_for: Collection[str]) -> str | None:
    """Returns the first non-default config key outside `accounted_for` that changes a text model's output."""
    settings = config.to_dict()
    defaults = type(config)().to_dict()
    others = (key for key in settings if not key.startswith("_") and key not in {*_HARMLESS, *accounted_for})
    suspects = tuple(key for key in others if settings[key] != defaults.get(key))
    kind: Any = type(config)
    return _first_that_matters(kind, json.dumps(settings, default=str), suspects) if suspects else None


@lru_cache(maxsize=8)  # a size budget plans many times
def _first_that_matters(kind: Any, config: str, suspects: tuple[str, ...]) -> str | None:
    tiny = _shrunk(json.loads(config))
    expected = _output(kind, tiny)

    def is_same_without(keys: Collection[str]) -> bool:
        found = _output(kind, {key: value for key, value in tiny.items() if key not in keys})
        if expected is None or found is None:  # what cannot be shown to be harmless counts as harmful
            return False
        return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5)

    if is_same_without(suspects):
        return None
    return next((key for key in suspects if not is_same_without([key])), suspects[0])


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Shrinks a config to two attention heads of the real width, and enough layers to have one of each type."""
    head_width = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    kinds = settings.get("layer_types") or []
    depth = min(settings["num_hidden_layers"], max([2, *(kinds.index(kind) + 1 for kind in set(kinds))]))
    tiny = settings | {key: size for key, size in _TINY_SIZES.items() if settings.get(key)}
    tiny |= {key: settings[key][:depth] for key in _BY_LAYER if settings.get(key)}
    tiny |= {"hidden_size": 2 * head_width, "num_hidden_layers": depth}
    if "mamba_expand" in settings:
        tiny |= {"mamba_d_head": head_width, "mamba_n_heads": 2 * settings["mamba_expand"]}
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
    if by_layer := settings.get("per_layer_config"):
        kept = {layer: own for layer, own in by_layer.items() if int(layer) < depth}
        tiny["per_layer_config"] = {
            layer: {key: _TINY_SIZES.get(key, own[key]) for key in own} for layer, own in kept.items()
        }
    tiny |= {key: min(settings[key], most) for key, most in _AT_MOST.items() if settings.get(key)}
    return tiny | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


@torch.no_grad()
def _output(kind: Any, settings: dict[str, Any]) -> Tensor | None:
    """Returns the output of a seeded random model with these settings, or None if it cannot be built or run."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

    try:
        with torch.random.fork_rng([]):
            config = kind.from_dict(json.loads(json.dumps(settings)))
            is_encoder = not getattr(config, "is_decoder", True) and not hasattr(config, "rope_parameters")
            has_a_head = kind in MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
            model = (AutoModelForCausalLM if has_a_head else AutoModel).from_config(config, dtype=torch.float32).eval()
            torch.manual_seed(0)
            # Large enough that attention picks tokens, and that a cap or a clamp shows.
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    parameter.normal_(0, 2 / parameter.shape[-1] ** 0.5)
                else:
                    parameter.uniform_(0.5, 1.5)
            ids = torch.randint(config.vocab_size, (1, _TOKENS))
            return model(input_ids=ids, use_cache=False, return_dict=True)[0]
    except Exception as error:  # the model's own code, on the user's settings
        raise_if_out_of_memory(error)
        return None
