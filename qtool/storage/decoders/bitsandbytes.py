"""bitsandbytes' nf4 and fp4, with or without double quantization, and LLM.int8."""

import json
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtool.numeric.bnb import unnest_scales
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import derive

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


class BitsandbytesDecoder(Decoder):
    scheme = "bitsandbytes"

    def applies(self) -> bool:
        is_unnamed = not self.method and bool(self.config.get("load_in_4bit") or self.config.get("load_in_8bit"))
        return self.method == "bitsandbytes" or is_unnamed

    def decoded(self) -> Checkpoint:
        derivations = {}
        for state_name in (name for name in self.checkpoint.specs if _STATE in name):
            weight = state_name.partition(_STATE)[0]
            state = json.loads(self.checkpoint.read(state_name).numpy().tobytes())
            names = [*(weight + part for part in _PARTS), state_name]
            derivations[weight] = self.weight(names, state["shape"], partial(self._four_bits, weight, state))
        for layer in self.layers_with("SCB"):
            names = [f"{layer}.{part}" for part in ("weight", "SCB", "weight_format")]
            if names[2] in self.checkpoint.specs and self.checkpoint.read(names[2]).any():
                raise self.refusal(f"{layer} is stored in a GPU's own order")
            derivations[names[0]] = self.weight(names, self.spec(names[0]).shape, partial(self._eight_bits, layer))
        return derive(self.checkpoint, derivations)

    def _four_bits(self, weight: str, state: dict[str, Any]) -> Tensor:
        read = self.checkpoint.read
        count = math.prod(state["shape"])
        packed = read(weight).flatten().view(torch.uint8)
        scales = read(f"{weight}.absmax")
        if "nested_offset" in state:
            table = read(f"{weight}.nested_quant_map")
            peaks = read(f"{weight}.nested_absmax")
            scales = unnest_scales(scales, table, peaks, state["nested_blocksize"], state["nested_offset"])
        codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[:count]
        values = read(f"{weight}.quant_map").float()[codes.int()]
        return values.mul_(scales.float().repeat_interleave(state["blocksize"])[:count]).view(state["shape"])

    def _eight_bits(self, layer: str) -> Tensor:
        return self.checkpoint.read(f"{layer}.weight") * (self.checkpoint.read(f"{layer}.SCB").float()[:, None] / 127)
