"""Reads the layout of AutoGPTQ and GPTQModel, v1 and v2, with or without act-order."""

from collections.abc import Mapping
from typing import Any

import torch

from qtool.numeric.packing import packed_words, unpack_words
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder, IntegerWeight, Tensors
from qtool.storage.derived import derive

PARTS = ("qweight", "qzeros", "scales", "g_idx")
BITS = (2, 3, 4, 8)
VERSIONS = ("gptq", "gptq_v2")
_A_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def version_of(config: Mapping[str, Any]) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def read_gptq(tensors: Tensors, version: str = "gptq") -> IntegerWeight:
    words, zero_words, scales, g_idx = (tensors[part] for part in PARTS)
    bits = 32 * len(words) // len(g_idx)
    # v1 stores each zero point minus one, subtracted from the whole word where the fields divide it.
    if version == "gptq" and bits != 3:
        zero_words = zero_words + _A_ONE_IN_EACH_FIELD[bits]
    zeros = unpack_words(zero_words, bits, scales.shape[1])
    if version == "gptq" and bits == 3:
        zeros = (zeros + 1) & 7
    return IntegerWeight(unpack_words(words.T, bits, len(g_idx)), scales.T, zeros.T, g_idx)


class GptqDecoder(Decoder):
    scheme = "GPTQ"

    def decoded(self) -> Checkpoint:
        version = version_of(self.config)
        if version not in VERSIONS or self.config.get("is_marlin_format"):
            raise self.refusal(f"its format is {version}")
        if extra := next((key for key in ("rotation", "adapter") if self.config.get(key)), None):
            raise self.refusal(f"its config sets '{extra}'")
        derivations = {}
        for layer in self.layers_with("qweight"):
            codes, zeros, scales, g_idx = (self.spec(f"{layer}.{part}") for part in PARTS)
            groups, outputs = scales.shape
            (inputs,) = g_idx.shape
            bits = 32 * codes.shape[0] // inputs  # it may differ from layer to layer
            expected = (packed_words(inputs, bits), outputs), (groups, packed_words(outputs, bits))
            if codes.dtype != torch.int32 or bits not in BITS or (codes.shape, zeros.shape) != expected:
                raise self.refusal(f"the tensors of {layer} have mismatched shapes or dtypes")
            derivations[f"{layer}.weight"] = self.weight(
                f"{layer}.", PARTS, (outputs, inputs), lambda tensors: read_gptq(tensors, version).dequantize()
            )
        return derive(self.checkpoint, derivations)
