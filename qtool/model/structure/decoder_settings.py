"""What a config says of sliding windows and activations, for loaders that know less of them than transformers does."""

from typing import Any

from torch.utils._pytree import tree_leaves


def int_setting(config: Any, *keys: str) -> int:
    """Returns the first of these keys that a config sets, or 0. Of a list with a value per layer, the largest."""
    for key in keys:
        if value := vars(config).get(config.attribute_map.get(key, key)):
            return max(tree_leaves(value))
    return 0


def sliding_window(config: Any) -> int | None:
    """Where some layer attends to fewer tokens than the model takes."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return window if window and window < config.max_position_embeddings else None


def activation_of(config: Any) -> str | None:
    """Gemma's configs may hold both keys, and its code reads only the longer."""
    return getattr(config, "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act", None)


def full_attention_period(config: Any) -> int | None:
    """N, where the last of every N layers has full attention, and no other has."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    return period if full == [count % period == 0 for count in range(1, len(full) + 1)] else None
