"""Describes Phi-3 and Phi-4 for GGUF. Their fused matrices stay fused."""

from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import Family
from qtool.outputs.gguf.rotary import longrope_switch


class Phi3(Family):
    name = "phi3"
    derives_head_width = True
    rotary_kinds = ("default", "longrope")
    own_settings = ("original_max_position_embeddings", "partial_rotary_factor")

    @property
    def context_length(self) -> int:
        """The context length, capped where llama.cpp would switch to LongRoPE's long factors even for short texts."""
        return min(super().context_length, longrope_switch(self.config) or super().context_length)

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        stated = (length for length in ("long", "short") if f"{length}_factor" in self.rotary)
        return {f"rope_factors_{each}.weight": torch.tensor(self.rotary[f"{each}_factor"]).float() for each in stated}
