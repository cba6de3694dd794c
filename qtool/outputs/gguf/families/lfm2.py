"""Describes LFM2 for GGUF. Most of its layers have a short convolution in place of attention."""

from qtool.outputs.gguf.families.family import Family, Settings


class Lfm2(Family):
    name = "lfm2"
    derives_head_width = True
    own_settings = (
        *("norm_eps", "conv_L_cache", "conv_bias", "full_attn_idxs"),
        *("block_ff_dim", "block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"),  # only widths
    )

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.head_count_kv": self.key_value_heads_by_layer(),
            "shortconv.l_cache": self.config.conv_L_cache,
        }
