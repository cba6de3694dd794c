"""A small vision-language model for each kind of tower that llama.cpp runs."""

import json

import torch
import transformers
from laptop_models import THETA, family_model
from small_models import save

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "patch_size": 8, "num_position_embeddings": 64}
_SECTIONS = {"rope_parameters": THETA | {"mrope_section": [12, 10, 10], "mrope_interleaved": True}}
_GEMMA4 = {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 64}
WRAPPERS = {
    "gemma3": ("gemma3", {"image_size": 64, "patch_size": 8}, {"mm_tokens_per_image": 16}),
    "smolvlm": ("llama", {"image_size": 64, "patch_size": 8}, {"scale_factor": 2}),
    "mistral3": ("mistral", {"model_type": "pixtral", "head_dim": 32, "patch_size": 8, "hidden_act": "silu"}, {}),
    "qwen3_vl": ("qwen3", _QWEN | {"deepstack_visual_indexes": [1]}, {}),
    "qwen3_vl_moe": ("qwen3_moe", _QWEN | {"deepstack_visual_indexes": [0]}, {}),
    "qwen3_5": ("qwen3.5", _QWEN, {}),
    "gemma4": ("gemma4", _GEMMA4 | {"standardize": True, "use_clipped_linears": True}, {}),
}


@torch.no_grad()
def wrapped(wrapper):
    family, vision, own = WRAPPERS[wrapper]
    text = family_model(family, **(_SECTIONS if wrapper.startswith("qwen3_vl") else {}))
    settings = {
        key: value
        for key, value in text.config.to_dict().items()
        if not (wrapper.startswith("qwen3_vl") and key == "model_type")
    }
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=settings, vision_config=_TOWER | vision, pad_token_id=None, **own
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.fill_(2 if key.endswith("_max") else -1.5)
        elif tensor.dim() == 1:
            tensor.normal_(0 if "bias" in key else 1, 0.2)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    model.get_decoder().load_state_dict(text.model.state_dict())
    return model


def save_with_its_processor(model, folder):
    """Any other model is just saved."""
    kind = model.config.model_type
    save(model, folder)
    if kind in WRAPPERS:
        halves = {} if kind == "gemma4" else {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(halves))
    if kind == "mistral3":  # in place of the byte 0, which no text has
        file = folder / "tokenizer.json"
        file.write_text(file.read_text(encoding="utf-8").replace('"\u0100"', '"[IMG_BREAK]"'), encoding="utf-8")
    return folder
