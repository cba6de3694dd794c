"""Describes Qwen2, Qwen3 and Qwen3-VL, dense and MoE, for GGUF."""

from typing import ClassVar

from qtool.outputs.gguf.families.family import QKV, Family, Settings
from qtool.outputs.gguf.rotary import rotary_sections


class Qwen3(Family):
    name = "qwen3"

    def opens_in_transformers(self) -> bool:
        return not self.experts


class Qwen2(Qwen3):
    name = "qwen2"
    biased_roles = QKV
    derives_head_width = True


class QwenMoe(Family):
    own_settings: ClassVar[tuple[str, ...]] = (
        *("norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"),
        *("moe_intermediate_size", "shared_expert_intermediate_size"),
    )
    renormalises = True
    """True if llama.cpp normalises the routing weights of the chosen experts to sum to one."""

    def faults(self) -> dict[str, object]:
        config = self.config
        renormalises = getattr(self.config, "norm_topk_prob", True)
        has_dense_layers = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1
        return super().faults() | {
            f"norm_topk_prob = {renormalises}": renormalises != self.renormalises,
            "layers without experts": has_dense_layers,
        }

    def settings(self) -> Settings:
        settings = super().settings() | {"expert_feed_forward_length": self.config.moe_intermediate_size}
        shared = getattr(self.config, "shared_expert_intermediate_size", None)
        return settings | ({"expert_shared_feed_forward_length": shared} if shared else {})


class Qwen3Moe(QwenMoe):
    name = "qwen3moe"


class Qwen2Moe(QwenMoe, Qwen2):
    name = "qwen2moe"
    renormalises = False

    def faults(self) -> dict[str, object]:
        return super().faults() | {"an LM head that is tied to its embedding": self.config.tie_word_embeddings}


class Qwen3Vl(Family):
    name = "qwen3vl"

    def faults(self) -> dict[str, object]:
        return super().faults() | {
            "M-RoPE sections that are not interleaved": self.rotary.get("mrope_interleaved") is False
        }

    def settings(self) -> Settings:
        sections = rotary_sections(self.rotary, self.head_width, usual=[24, 20, 20])
        return super().settings() | {"rope.dimension_sections": sections}


class Qwen3VlMoe(Qwen3Vl, QwenMoe):
    name = "qwen3vlmoe"
