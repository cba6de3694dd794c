"""Recognizes the models of libraries other than transformers, to say what qtool can do with them."""

from collections.abc import Collection, Mapping
from typing import Any

from qtool.common.errors import InputError

_WAYS = (
    "Give one of its .safetensors files, to quantize it as bare weights with a data-free --method, "
    "or load the model in Python and call qtool.quantize_module."
)


def refuse_diffusers(name: str, files: Collection[str]) -> None:
    if "model_index.json" in files or any(file.startswith("diffusion_pytorch_model") for file in files):
        raise InputError(f"{name} is a diffusers model, and qtool reads folders of transformers' models. {_WAYS}")


def refuse_timm(name: str, config: Mapping[str, Any]) -> None:
    if "pretrained_cfg" in config and "model_type" not in config:
        raise InputError(f"{name} is a timm model, and qtool reads folders of transformers' models. {_WAYS}")
