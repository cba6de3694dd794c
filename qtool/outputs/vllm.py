"""What vLLM demands of the layouts that it reads."""

FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Siblings that vLLM joins into one matrix, which must therefore share a format."""
