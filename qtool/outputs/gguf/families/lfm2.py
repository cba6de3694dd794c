"""LFM2, in which most layers have a short convolution in place of attention."""

from dataclasses import replace

from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.tensor_mapping import TensorMapping


class Lfm2(Family):
    name = "lfm2"
    own_settings = (
        *("norm_eps", "conv_L_cache", "conv_bias", "full_attn_idxs"),
        *("block_ff_dim", "block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"),  # only widths
    )

    def faults(self) -> dict[str, object]:
        return super().faults() | {"a head width of its own": self.has_own_head_width}

    def settings(self) -> Settings:
        own: Settings = {
            "attention.head_count_kv": self.key_value_heads_by_layer(),
            "shortconv.l_cache": self.config.conv_L_cache,
        }
        return super().settings() | own

    def placed(self, place: TensorMapping) -> TensorMapping:
        return replace(place, file_shape=place.shape[::2]) if place.role == "shortconv.conv" else place
