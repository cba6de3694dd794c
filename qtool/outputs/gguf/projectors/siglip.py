"""Describes for mmproj files the SigLIP vision towers of Gemma 3, Idefics 3 and SmolVLM."""

import math
from typing import Any, ClassVar

from qtool.outputs.gguf.projectors.projector import Change, Projector

_NAMES = {
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}


class Siglip(Projector):
    names_in_a_block: ClassVar = {
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        **{rf"self_attn\.{side}_proj": f"attn_{side}" for side in ("q", "k", "v", "out")},
        r"mlp\.fc1": "ffn_up",
        r"mlp\.fc2": "ffn_down",
    }

    def faults(self) -> dict[str, object]:
        # llama.cpp takes such a file for an old one, in which the two layers had each other's names.
        is_square = self.vision.intermediate_size == self.vision.hidden_size
        return super().faults() | {"an MLP no wider than its input": is_square}

    def settings(self) -> dict[str, Any]:
        return self.sizes(self.vision.image_size, self.vision.layer_norm_eps)


class Idefics3(Siglip):
    name = "idefics3"
    image_processor = "Idefics3ImageProcessor"
    tower = r"\b(vision_model|connector)\."
    names: ClassVar = _NAMES | {r"modality_projection\.proj": "mm.model.fc"}

    def settings(self) -> dict[str, Any]:
        longest = (self.preprocessing.get("size") or {}).get("longest_edge", self.vision.image_size)
        return super().settings() | {"projector.scale_factor": self.config.scale_factor, "preproc_image_size": longest}


class Gemma3Projector(Siglip):
    name = "gemma3"
    image_processor = "Gemma3ImageProcessor"
    tower = r"\b(vision_tower\.(?!(vision_model\.)?head\.)|multi_modal_projector\.)"
    names: ClassVar = _NAMES | {
        "mm_input_projection_weight": "mm.input_projection.weight",
        "mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    def settings(self) -> dict[str, Any]:
        pooled = self.vision.image_size // self.vision.patch_size // math.isqrt(self.config.mm_tokens_per_image)
        return super().settings() | {"projector.scale_factor": pooled}

    def changed(self, name: str) -> dict[str, Change]:
        return {name: lambda values: values.float() + 1} if name == "mm.soft_emb_norm.weight" else super().changed(name)
