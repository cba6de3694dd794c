"""Reads AutoAWQ's GEMM layout."""

from collections.abc import Mapping
from typing import Any

from qtool.numeric.packing import unpack_awq
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder, IntegerWeight, Tensors
from qtool.storage.derived import derive

PARTS = ("qweight", "qzeros", "scales")


def is_gemm(config: Mapping[str, Any]) -> bool:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    return (version, config.get("bits", 4), config.get("zero_point", True)) == ("gemm", 4, True)


def read_awq(tensors: Tensors) -> IntegerWeight:
    return IntegerWeight(unpack_awq(tensors["qweight"]), tensors["scales"].T, unpack_awq(tensors["qzeros"]))


class AwqDecoder(Decoder):
    scheme = "AWQ"

    def decoded(self) -> Checkpoint:
        if not is_gemm(self.config):
            raise self.refusal("it is not 4-bit GEMM with zero points")
        if scaled := self.layers_with("act.scales"):
            raise self.refusal(f"it scales the activations of {scaled[0]} at run time")
        derivations = {}
        for layer in self.layers_with("qweight"):
            (inputs, words), zeros, (groups, outputs) = (self.spec(f"{layer}.{part}").shape for part in PARTS)
            if outputs != 8 * words or zeros != (groups, words) or inputs % groups:
                raise self.refusal(f"the tensors of {layer} have mismatched shapes")
            derivations[f"{layer}.weight"] = self.weight(
                f"{layer}.", PARTS, (outputs, inputs), lambda tensors: read_awq(tensors).dequantize()
            )
        return derive(self.checkpoint, derivations)
