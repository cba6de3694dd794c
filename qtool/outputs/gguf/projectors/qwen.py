"""The tower of Qwen3-VL and Qwen3.5."""

import math
import re
from typing import Any, ClassVar

from qtool.outputs.gguf.families.family import Settings
from qtool.outputs.gguf.projectors.projector import Change, Projector

_NORM_EPSILON = 1e-6
_OF_A_TAP = re.compile(r"v\.deepstack\.(\d+)")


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
        own = {
            "patches that are merged other than two by two": (vision.spatial_merge_size, vision.temporal_patch_size)
            != (2, 2),
            "a rotary base other than 10,000": getattr(vision, "rope_parameters", {}).get("rope_theta", 10_000)
            != 10_000,
        }
        return super().faults() | own

    def settings(self) -> dict[str, Any]:
        image_size = math.isqrt(self.vision.num_position_embeddings) * self.vision.patch_size
        taps = [layer in self._tapped for layer in range(self.vision.depth)]
        return self.sizes(image_size, _NORM_EPSILON) | {"spatial_merge_size": 2, "is_deepstack_layers": taps}

    def text_settings(self) -> Settings:
        return {"n_deepstack_layers": len(self._tapped)} if self._tapped else {}

    def changed(self, name: str) -> dict[str, Change]:
        if name == "v.patch_embd.weight":  # one kernel for each of a video's two frames
            return {name: lambda kernel: kernel[:, :, 0], f"{name}.1": lambda kernel: kernel[:, :, 1]}
        return super().changed(_OF_A_TAP.sub(lambda found: f"v.deepstack.{self._tapped[int(found[1])]}", name))

    @property
    def _tapped(self) -> list[int]:
        """The layers whose features also go into the language model's first blocks."""
        is_tapping = self.config.model_type.startswith("qwen3_vl")
        return list(self.vision.deepstack_visual_indexes) if is_tapping else []
