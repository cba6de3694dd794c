"""Tensors of a GGUF file that are none of the graded model's: draft layers, a tower's, and a template's own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.outputs.gguf.block_bytes import matrix_spec, pack_blocks
from qtool.outputs.gguf.mix import fitting_type
from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.storage.checkpoint import DTYPES, Checkpoint, Spec, all_finite
from qtool.storage.derived import Derivation


@dataclass(frozen=True)
class Extra:
    place: TensorMapping
    read: Callable[[Checkpoint], Tensor]
    """From the source."""
    kind: str = "F32"
    """ggml's name for its type. One that is not a float is rounded to nearest."""

    @property
    def is_rounded(self) -> bool:
        return self.kind not in DTYPES

    def derivation(self, source: Checkpoint) -> Derivation:
        place = self.place
        if self.is_rounded:
            spec = matrix_spec(self.kind, place.rows, place.columns)
            return Derivation((), spec, lambda: pack_blocks(GGML_TYPES[self.kind].quantize(self._read(source).float())))
        return Derivation((), Spec(DTYPES[self.kind], place.shape), lambda: self._as_floats(source))

    def _read(self, source: Checkpoint) -> Tensor:
        values = self.read(source)
        if not all_finite(values):
            raise InputError(
                f"The weights for {self.place.names[0]} hold NaN or infinity. Fetch or save the model again."
            )
        return values

    def _as_floats(self, source: Checkpoint) -> Tensor:
        values = self._read(source).to(DTYPES[self.kind]).reshape(self.place.shape)
        if values.dtype == torch.float16 and not all_finite(values):
            raise InputError(f"{self.place.names[0]} has values beyond the range of fp16. Use --format auto.")
        return values


def draft_kind(place: TensorMapping, mix: str) -> str:
    """For a layer that predicts further tokens. It is not calibrated, and the model checks whatever it drafts."""
    if not place.is_matrix:
        return "F32"
    if mix in DTYPES:
        return mix
    is_bulk = place.expert is not None or "embed_tokens" in place.role or "shared_head" in place.role
    return fitting_type("Q4_K" if is_bulk and mix != "Q8_0" else "Q8_0", place.columns)
