"""Translates transformers' `rope_parameters` into llama.cpp's RoPE settings."""

import math
from collections.abc import Collection, Mapping
from typing import Any

_ALWAYS_KNOWN = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
_KNOWN = {
    "default": {"mrope_section", "mrope_interleaved"},  # text has the same position in every section
    "linear": {"factor"},
    "yarn": {"factor", "attention_factor", "mrope_section", "mrope_interleaved"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "attention_factor", "long_factor", "short_factor"},
}
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def rotary_fault(rotary: Mapping[str, Any], kinds: Collection[str]) -> str | None:
    """Names the first RoPE setting that llama.cpp cannot reproduce, given the `kinds` of scaling that it supports."""
    if (kind := rotary.get("rope_type", "default")) not in kinds:
        return f"{kind} RoPE scaling"
    unknown = (key for key in rotary if key not in _ALWAYS_KNOWN | _KNOWN[kind])
    odd = next((key for key in unknown if rotary[key] != _FIXED_IN_YARN.get(key)), None)
    return odd and f"the RoPE setting {odd} = {rotary[odd]}"


def rotary_settings(rotary: Mapping[str, Any], head_width: int, context: int) -> dict[str, Any]:
    kind = rotary.get("rope_type")
    original = rotary.get("original_max_position_embeddings") or context
    factor = rotary.get("factor") or context / original
    settings = {
        "rope.dimension_count": int(head_width * rotary.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rotary["rope_theta"]),
    }
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("linear", "yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = original
    if kind == "yarn" and "attention_factor" in rotary:  # llama.cpp multiplies its own usual factor by this
        settings["rope.scaling.attn_factor"] = rotary["attention_factor"] / (1 + 0.1 * math.log(max(factor, 1)))
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        settings["rope.scaling.attn_factor"] = float(rotary.get("attention_factor", usual))
    return settings


def rotary_sections(rotary: Mapping[str, Any], head_width: int, usual: list[int]) -> list[int]:
    """Returns the section sizes for interleaved M-RoPE, where time, height and width take the frequencies in turn.

    transformers gives leftover frequencies to time, and llama.cpp would not rotate them at all. With wider
    sections, text is computed exactly, and an image differs only in its slowest frequencies.
    """
    pairs = int(head_width * rotary.get("partial_rotary_factor", 1)) // 2
    stated = rotary.get("mrope_section", usual)[:3]
    return [*(max(size, math.ceil((pairs - axis) / 3)) for axis, size in enumerate(stated)), 0]


def longrope_switch(config: Any) -> int | None:
    """Returns the context above which llama.cpp takes LongRoPE's long factors, even for a short text."""
    rotary = getattr(config, "rope_parameters", None) or {}
    return rotary["original_max_position_embeddings"] if "long_factor" in rotary else None


def rope_override(config: Any, **changes: Any) -> dict[str, Any]:
    """Returns the config entries that change these RoPE parameters, under both the new key and the old one."""
    return dict.fromkeys(("rope_parameters", "rope_scaling"), config.rope_parameters | changes)
