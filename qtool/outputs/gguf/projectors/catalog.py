"""Registers the vision towers that qtool can write as an mmproj file, by the model's `model_type`."""

from qtool.common.registry import Registry
from qtool.outputs.gguf.projectors.projector import Projector

_HERE = "qtool.outputs.gguf.projectors"

PROJECTORS: Registry[type[Projector]] = Registry(
    {
        "gemma3": f"{_HERE}.siglip:Gemma3Projector",
        "gemma4": f"{_HERE}.gemma4:Gemma4Projector",
        "idefics3": f"{_HERE}.siglip:Idefics3",
        "mistral3": f"{_HERE}.pixtral:Mistral3",
        "qwen3_5": f"{_HERE}.qwen:Qwen3VlProjector",
        "qwen3_5_moe": f"{_HERE}.qwen:Qwen3VlProjector",
        "qwen3_vl": f"{_HERE}.qwen:Qwen3VlProjector",
        "qwen3_vl_moe": f"{_HERE}.qwen:Qwen3VlProjector",
        "smolvlm": f"{_HERE}.siglip:Idefics3",
    }
)
