"""The layout of AutoGPTQ and GPTQModel, in both its versions, with or without activation order."""

from functools import partial

import torch
from torch import Tensor

from qtool.numeric.packing import packed_words, unpack_words
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import derive

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_A_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class GptqDecoder(Decoder):
    scheme = "GPTQ"

    def applies(self) -> bool:
        return self.method == "gptq"

    @property
    def _version(self) -> str:
        return str(self.config.get("checkpoint_format") or self.config.get("format") or "gptq").lower()

    def decoded(self) -> Checkpoint:
        if self._version not in ("gptq", "gptq_v2") or self.config.get("is_marlin_format"):
            raise self.refusal(f"its format is {self._version}")
        if extra := next((key for key in ("rotation", "adapter") if self.config.get(key)), None):
            raise self.refusal(f"it has a {extra}")
        derivations = {}
        for layer in self.layers_with("qweight"):
            names = [f"{layer}.{part}" for part in _PARTS]
            codes, zeros, scales, order = map(self.spec, names)
            (groups, outputs) = scales.shape
            (inputs,) = order.shape
            bits = 32 * codes.shape[0] // inputs  # it may differ from layer to layer
            fits = codes.shape == (packed_words(inputs, bits), outputs) and zeros.shape == (
                groups,
                packed_words(outputs, bits),
            )
            if codes.dtype != torch.int32 or bits not in (2, 3, 4, 8) or not fits:
                raise self.refusal(f"the tensors of {layer} do not fit each other")
            derivations[f"{layer}.weight"] = self.weight(names, (outputs, inputs), partial(self._weight, names, bits))
        return derive(self.checkpoint, derivations)

    def _weight(self, names: list[str], bits: int) -> Tensor:
        words, zero_words, scales, groups = map(self.checkpoint.read, names)
        # The first version stores each zero point less one, taken from the whole word where the fields divide it.
        is_first = self._version == "gptq"
        if is_first and bits != 3:
            zero_words = zero_words + _A_ONE_IN_EACH_FIELD[bits]
        zeros = unpack_words(zero_words, bits, scales.shape[1])
        if is_first and bits == 3:
            zeros = (zeros + 1) & 7
        codes = unpack_words(words.T, bits, len(groups)).float()
        return (codes - zeros[groups].T) * scales.float()[groups].T
