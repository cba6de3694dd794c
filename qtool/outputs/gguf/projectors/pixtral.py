"""Describes Mistral 3's vision tower, which is Pixtral's, for an mmproj file."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from qtool.model.tokenizer import load_tokenizer
from qtool.outputs.gguf.extras import ExtraTensor
from qtool.outputs.gguf.projectors.projector import Change, Projector
from qtool.outputs.gguf.tensor_mapping import transposed_order

_NORM_EPSILON = 1e-5


class Mistral3(Projector):
    name = "pixtral"
    tower = r"\b(vision_tower|multi_modal_projector)\."
    names: ClassVar = {
        "patch_conv": "v.patch_embd",
        "ln_pre": "v.pre_ln",
        r"multi_modal_projector\.norm": "mm.input_norm",
        r"patch_merger\.merging_layer": "mm.patch_merger",
        r"multi_modal_projector\.linear_(\d)": r"mm.\1",
    }
    names_in_a_block: ClassVar = {
        "attention_norm": "ln1",
        "ffn_norm": "ln2",
        **{rf"attention\.{side}_proj": f"attn_{side}" for side in "qkv"},
        r"attention\.o_proj": "attn_out",
        **{rf"feed_forward\.{side}_proj": f"ffn_{side}" for side in ("gate", "up", "down")},
    }
    image_processor = "PixtralImageProcessor"

    def faults(self) -> dict[str, object]:
        return super().faults() | {
            "a RoPE base other than 10,000": self.vision.rope_parameters["rope_theta"] != 10_000,
            "features from a layer other than its last": self.config.vision_feature_layer != -1,
            "a projector without GELU": self.config.projector_hidden_act != "gelu",
            "no [IMG_BREAK] token": self._break_token is None,
        }

    def settings(self) -> dict[str, Any]:
        merging = {"spatial_merge_size": self.config.spatial_merge_size}
        return self.sizes(self.vision.image_size, _NORM_EPSILON) | merging

    def changed(self, name: str) -> dict[str, Change]:
        if not name.endswith(("attn_q.weight", "attn_k.weight")):
            return super().changed(name)
        width = self.vision.hidden_size // self.vision.num_attention_heads
        return {name: lambda rows: rows[transposed_order(len(rows), 2, width // 2)]}

    def tensors(self) -> Iterator[ExtraTensor]:
        """Yields the tower's tensors and the [IMG_BREAK] embedding, which llama.cpp appends to each row of patches."""
        yield from super().tensors()
        embedding = f"{self.skeleton.name_of(self.skeleton.model.get_input_embeddings())}.weight"
        yield self.extra(embedding, "v.token_embd.img_break", lambda rows: rows[self._break_token])

    @cached_property
    def _break_token(self) -> int | None:
        return load_tokenizer(self.folder, self.config, trusted=self.skeleton.trusted).get_vocab().get("[IMG_BREAK]")
