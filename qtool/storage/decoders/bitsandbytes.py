"""Reads bitsandbytes checkpoints: nf4 and fp4, with or without double quantization, and LLM.int8."""

import json
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtool.numeric.bnb import unnest_scales
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder, Tensors
from qtool.storage.derived import derive

STATE = ".quant_state.bitsandbytes__"
"""The part of a tensor name that marks a JSON quant state. The type, nf4 or fp4, follows it."""
_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_INT8_PARTS = ("weight", "SCB", "weight_format")


def read_state(stored: Tensor) -> dict[str, Any]:
    return json.loads(stored.numpy().tobytes())


def read_4bit(tensors: Tensors, state: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the flat codes and each block's absmax. `tensors` is keyed by what follows the weight's name."""
    packed = tensors[""].flatten().view(torch.uint8)
    absmax = tensors[".absmax"]
    if ".nested_absmax" in tensors:
        nested = tensors[".nested_quant_map"], tensors[".nested_absmax"]
        absmax = unnest_scales(absmax, *nested, state["nested_blocksize"], state["nested_offset"])
    return torch.stack([packed >> 4, packed & 15], 1).flatten(), absmax


class BitsandbytesDecoder(Decoder):
    scheme = "bitsandbytes"

    def applies(self) -> bool:
        is_unnamed = not self.method and bool(self.config.get("load_in_4bit") or self.config.get("load_in_8bit"))
        return super().applies() or is_unnamed

    def decoded(self) -> Checkpoint:
        derivations = {}
        for name in (name for name in self.checkpoint.specs if STATE in name):
            weight = name.partition(STATE)[0]
            state = read_state(self.checkpoint.read(name))
            parts = [*_PARTS, name.removeprefix(weight)]
            derivations[weight] = self.weight(weight, parts, state["shape"], partial(_dequantize_4bit, state))
        for layer in self.layers_with("SCB"):
            if (order := f"{layer}.weight_format") in self.checkpoint.specs and self.checkpoint.read(order).any():
                raise self.refusal(f"{layer} is stored in a GPU-specific tile order")
            shape = self.spec(f"{layer}.weight").shape
            derivations[f"{layer}.weight"] = self.weight(
                f"{layer}.", _INT8_PARTS, shape, lambda parts: parts["weight"] * (parts["SCB"].float()[:, None] / 127)
            )
        return derive(self.checkpoint, derivations)


def _dequantize_4bit(state: dict[str, Any], tensors: Tensors) -> Tensor:
    codes, absmax = read_4bit(tensors, state)
    values = tensors[".quant_map"].float()[codes[: math.prod(state["shape"])].int()]
    return values.mul_(absmax.float().repeat_interleave(state["blocksize"])[: len(values)]).view(state["shape"])
