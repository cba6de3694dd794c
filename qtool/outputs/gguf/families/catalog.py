"""Registers the model families that qtool can write as GGUF, by the `model_type` of the text config."""

from qtool.common.registry import Registry
from qtool.outputs.gguf.families.family import Family

_HERE = "qtool.outputs.gguf.families"

FAMILIES: Registry[type[Family]] = Registry(
    {
        "bert": f"{_HERE}.bert:Bert",
        "deepseek_v3": f"{_HERE}.deepseek:DeepseekV3",
        "gemma2": f"{_HERE}.gemma:Gemma2",
        "gemma3_text": f"{_HERE}.gemma:Gemma3",
        "gemma4_text": f"{_HERE}.gemma4:Gemma4",
        "glm4_moe": f"{_HERE}.deepseek:Glm4Moe",
        "glm4_moe_lite": f"{_HERE}.deepseek:DeepseekV3",
        "gpt_oss": f"{_HERE}.gpt_oss:GptOss",
        "granite": f"{_HERE}.granite:Granite",
        "granitemoe": f"{_HERE}.granite:Granite",
        "granitemoehybrid": f"{_HERE}.granite:Granite4",
        "lfm2": f"{_HERE}.lfm2:Lfm2",
        "llama": f"{_HERE}.llama:Llama",
        "mistral": f"{_HERE}.llama:Llama",
        "mixtral": f"{_HERE}.llama:Llama",
        "phi3": f"{_HERE}.phi:Phi3",
        "qwen2": f"{_HERE}.qwen:Qwen2",
        "qwen2_moe": f"{_HERE}.qwen:Qwen2Moe",
        "qwen3": f"{_HERE}.qwen:Qwen3",
        "qwen3_5_moe_text": f"{_HERE}.qwen35:Qwen35Moe",
        "qwen3_5_text": f"{_HERE}.qwen35:Qwen35",
        "qwen3_moe": f"{_HERE}.qwen:Qwen3Moe",
        "qwen3_vl_moe_text": f"{_HERE}.qwen:Qwen3VlMoe",
        "qwen3_vl_text": f"{_HERE}.qwen:Qwen3Vl",
        "smollm3": f"{_HERE}.llama:SmolLm3",
    }
)
WRAPPERS = (
    *("gemma3", "gemma4", "idefics3", "lfm2_vl", "llava", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"),
    *("qwen3_vl_moe", "smolvlm"),
)
"""The vision-language model types that pass plain text to their decoder unchanged."""
