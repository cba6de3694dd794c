"""Phi-3 and Phi-4, whose fused matrices stay fused."""

from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.families.family import Family


class Phi3(Family):
    name = "phi3"
    rotary_kinds = ("default", "longrope")
    own_settings = ("original_max_position_embeddings", "partial_rotary_factor")

    @property
    def context_length(self) -> int:
        """llama.cpp takes the long factors for any text once its context is longer, transformers for a long text."""
        return min(super().context_length, self._original_length or super().context_length)

    def faults(self) -> dict[str, object]:
        return super().faults() | {"a head width of its own": self.has_own_head_width}

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        stated = (length for length in ("long", "short") if f"{length}_factor" in self.rotary)
        return {f"rope_factors_{each}.weight": torch.tensor(self.rotary[f"{each}_factor"]).float() for each in stated}

    def cautions(self) -> list[str]:
        if not self._original_length:
            return super().cautions()
        return [
            f"The file gives its context as {self.context_length} tokens. With a longer --ctx-size, llama.cpp takes "
            "the long rotary factors for short texts too, which transformers does not."
        ]

    @property
    def _original_length(self) -> int | None:
        return self.rotary["original_max_position_embeddings"] if "long_factor" in self.rotary else None
