"""Describes the vision tower of Qwen3-VL and Qwen3.5 for an mmproj file."""

import math
import re
from typing import Any, ClassVar

from qtool.outputs.gguf.families.family import Settings
from qtool.outputs.gguf.projectors.projector import Change, Projector

_NORM_EPSILON = 1e-6
_DEEPSTACK_NAME = re.compile(r"v\.deepstack\.(\d+)")


class Qwen3VlProjector(Projector):
    name = "qwen3vl_merger"
    image_processor = "Qwen2VLImageProcessor"
    tower = r"\bvisual\."
    block = r"blocks\.(\d+)\."
    names: ClassVar = {
        r"patch_embed\.proj": "v.patch_embd",
        "pos_embed": "v.position_embd",
        r"merger\.norm": "v.post_ln",
        r"merger\.linear_fc1": "mm.0",
        r"merger\.linear_fc2": "mm.2",
        r"deepstack_merger_list\.(\d+)\.(?:linear_)?(norm|fc1|fc2)": r"v.deepstack.\1.\2",
    }
    names_in_a_block: ClassVar = {
        "norm1": "ln1",
        "norm2": "ln2",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    }

    def faults(self) -> dict[str, object]:
        vision = self.vision
        return super().faults() | {
            "patch merging other than 2 by 2": (vision.spatial_merge_size, vision.temporal_patch_size) != (2, 2),
            "a RoPE base other than 10,000": getattr(vision, "rope_parameters", {}).get("rope_theta", 10_000) != 10_000,
        }

    def settings(self) -> dict[str, Any]:
        image_size = math.isqrt(self.vision.num_position_embeddings) * self.vision.patch_size
        is_deepstack = [layer in self._deepstack_layers for layer in range(self.vision.depth)]
        return self.sizes(image_size, _NORM_EPSILON) | {"spatial_merge_size": 2, "is_deepstack_layers": is_deepstack}

    def text_settings(self) -> Settings:
        return {"n_deepstack_layers": len(self._deepstack_layers)} if self._deepstack_layers else {}

    def changed(self, name: str) -> dict[str, Change]:
        if name == "v.patch_embd.weight":  # one kernel for each of a video's two frames
            return {name: lambda kernel: kernel[:, :, 0], f"{name}.1": lambda kernel: kernel[:, :, 1]}
        renamed = _DEEPSTACK_NAME.sub(lambda found: f"v.deepstack.{self._deepstack_layers[int(found[1])]}", name)
        return super().changed(renamed)

    @property
    def _deepstack_layers(self) -> list[int]:
        """The vision layers whose features also feed the language model's first blocks (DeepStack)."""
        has_deepstack = self.config.model_type.startswith("qwen3_vl")
        return list(self.vision.deepstack_visual_indexes) if has_deepstack else []
