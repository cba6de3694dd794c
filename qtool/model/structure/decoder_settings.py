"""Reads settings such as the sliding window and the activation function from a transformers config."""

from typing import Any

from torch.utils._pytree import tree_leaves


def int_setting(config: Any, *keys: str) -> int:
    """Returns the first of these keys that a config sets, or 0. Of a list with a value per layer, the largest."""
    for key in keys:
        if value := vars(config).get(config.attribute_map.get(key, key)):
            return max(tree_leaves(value))
    return 0


def sliding_window(config: Any) -> int | None:
    """Returns the sliding window's size if some layer attends to less than the full context, and otherwise None."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return window if window and window < config.max_position_embeddings else None


def activation_of(config: Any) -> str | None:
    """Returns the MLP's activation function. Gemma reads `hidden_activation`, even if `hidden_act` is set too."""
    return getattr(config, "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act", None)


def full_attention_period(config: Any) -> int | None:
    """Returns N if exactly every Nth layer has full attention, and None for any other pattern."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    return period if full == [count % period == 0 for count in range(1, len(full) + 1)] else None
