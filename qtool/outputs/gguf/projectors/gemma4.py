"""Describes Gemma 4's vision tower for an mmproj file."""

from typing import Any, ClassVar

from qtool.outputs.gguf.projectors.projector import Change, Projector

_CLIPPED = r"(?:\.linear)?"
_UNUSED_IMAGE_SIZE = 224
"""A dummy image size. llama.cpp requires one, but sizes each image by its token count."""


class Gemma4Projector(Projector):
    name = "gemma4v"
    tower = r"\b(vision_tower|embed_vision)\."
    names: ClassVar = {
        r"patch_embedder\.input_proj": "v.patch_embd",
        "position_embedding_table": "v.position_embd.weight",
        "std_(bias|scale)": r"v.std_\1",
        "embedding_projection": "mm.input_projection",
    }
    names_in_a_block: ClassVar = {
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        **{rf"self_attn\.{side}_norm": f"attn_{side}_norm" for side in "qk"},
        **{rf"self_attn\.{side}_proj{_CLIPPED}": f"attn_{side}" for side in "qkv"},
        rf"self_attn\.o_proj{_CLIPPED}": "attn_out",
        **{rf"mlp\.{side}_proj{_CLIPPED}": f"ffn_{side}" for side in ("gate", "up", "down")},
    }
    image_processor = "Gemma4ImageProcessor"

    def faults(self) -> dict[str, object]:
        vision = self.vision
        return super().faults() | {
            "a RoPE base other than 100": vision.rope_parameters["rope_theta"] != 100,
            "grouped-query attention": vision.num_key_value_heads != vision.num_attention_heads,
            "a non-standard head_dim": vision.head_dim * vision.num_attention_heads != vision.hidden_size,
        }

    def settings(self) -> dict[str, Any]:
        pooling = {"projector.scale_factor": self.vision.pooling_kernel_size}
        return self.sizes(_UNUSED_IMAGE_SIZE, self.vision.rms_norm_eps) | pooling

    def changed(self, name: str) -> dict[str, Change]:
        side = self.vision.patch_size
        if name == "v.patch_embd.weight":  # a linear layer on a patch's pixels, as a convolution
            return {name: lambda rows: rows.view(-1, side, side, 3).permute(0, 3, 1, 2)}
        return {name: lambda limit: limit.reshape(1)} if name.endswith(("_min", "_max")) else super().changed(name)
