"""Phi-3 and Phi-4, whose fused matrices stay fused."""

from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import Family


class Phi3(Family):
    name = "phi3"
    rotary_kinds = ("default", "longrope")

    def faults(self) -> dict[str, object]:
        return super().faults() | {"a head width of its own": self.has_own_head_width}

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        stated = (length for length in ("long", "short") if f"{length}_factor" in self.rotary)
        return {f"rope_factors_{each}.weight": torch.tensor(self.rotary[f"{each}_factor"]).float() for each in stated}

    def cautions(self) -> list[str]:
        if "long_factor" not in self.rotary:
            return super().cautions()
        original = self.rotary["original_max_position_embeddings"]
        return [
            *super().cautions(),
            f"llama.cpp takes the long rotary factors whenever --ctx-size is over {original}. "
            "transformers takes them only for a text that long.",
        ]
