"""A tiny model's folder, with what the published checkpoint has and vLLM reads, but transformers does not save."""

from folders import edit_config
from safetensors.torch import load_file, save_file

SETTINGS = {
    "lfm2": {"block_dim": 128, "conv_dim": 128},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


def as_published(folder, name, **settings):
    edit_config(folder, **(SETTINGS.get(name, {}) | settings))
    if name == "gemma3":
        tensors = load_file(folder / "model.safetensors")
        renamed = {
            key.replace("vision_model.", "").replace("tower.", "tower.vision_model."): t for key, t in tensors.items()
        }
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder
