"""Writes the Modelfile for Ollama, which ignores a GGUF file's own context length and sampling defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

LEAST_VERSION = "0.30.0"
"""The oldest supported Ollama version. Earlier ones drop most chat templates, and cannot load a split model."""

_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


def modelfile(weight_files: Sequence[str], context: int, generation: Mapping[str, Any]) -> str:
    """Returns an Ollama Modelfile for these splits and mmproj, with the source's `generation` sampling defaults."""
    sampling = {own: generation.get(key) for key, own in _PARAMETERS.items()}
    lines = [f"FROM ./{file}" for file in weight_files]
    lines += [f"REQUIRES {LEAST_VERSION}", f"PARAMETER num_ctx {context}"]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items() if isinstance(value, int | float)]
    return "\n".join(lines) + "\n"
