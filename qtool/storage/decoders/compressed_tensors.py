"""Reads compressed-tensors checkpoints: packed and plain integers, FP8, MXFP8, MXFP4 and NVFP4, in any mix."""

import torch
from torch import Tensor

from qtool.numeric.packing import packed_words, unpack_bits, unpack_words
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import (
    ACTIVATION_PARTS,
    Decoder,
    IntegerWeight,
    Tensors,
    dequantize_fp4,
    scale_values,
)
from qtool.storage.decoders.fp8 import FP8, fp8_weight
from qtool.storage.derived import Derivation, derive

UNSUPPORTED_KEYS = ("sparsity_config", "moe_sparsity_config", "transform_config")
_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", None,
)  # fmt: skip
_PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_shape",
    "weight_g_idx",
)


def read_integers(tensors: Tensors, bits: int, columns: int) -> IntegerWeight:
    """Unpacks an integer layer. Signed codes and zero points come back unsigned, offset by half their range."""
    if "weight_packed" in tensors:  # packing has added the offset already
        codes = unpack_words(tensors["weight_packed"], bits, columns)
    else:
        codes = tensors["weight"].view(torch.uint8) ^ 128
    scales = tensors["weight_scale"]
    scales = scales.view(-1, 1) if scales.dim() < 2 else scales
    zeros = tensors.get("weight_zero_point", torch.zeros_like(scales))
    if "weight_packed" in tensors and zeros.dtype == torch.int32:
        zeros = unpack_words(zeros.T, bits, len(codes)).T
    else:
        zeros = zeros.float() + 2 ** (bits - 1)
    g_idx = tensors.get("weight_g_idx")
    is_unset = g_idx is None or bool((g_idx < 0).any())
    return IntegerWeight(codes, scales, zeros.reshape(scales.shape), None if is_unset else g_idx)


def read_floats(tensors: Tensors, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the codes of an FP4 or FP8 layer, and its scales as plain factors."""
    packed = tensors.get("weight_packed")
    codes = tensors["weight"].view(torch.uint8) if packed is None else unpack_bits(packed, 4, columns)
    scales = scale_values(tensors["weight_scale"])
    if "weight_global_scale" in tensors:
        scales = scales.float() / tensors["weight_global_scale"].float()
    return codes, scales


class CompressedTensorsDecoder(Decoder):
    scheme = "compressed-tensors"

    def decoded(self) -> Checkpoint:
        if key := next(filter(self.config.get, UNSUPPORTED_KEYS), None):
            raise self.refusal(f"it has a {key}")
        for holder in (self.config, *(self.config.get("config_groups") or {}).values()):
            if holder.get("format") not in _FORMATS:
                raise self.refusal(f"its format is {holder['format']}")
        layers = self.layers_with("weight_scale")
        dropped = [f"{layer}.{part}" for layer in layers for part in _PARTS]
        dropped += [name for name in self.checkpoint.specs if name.endswith(ACTIVATION_PARTS)]
        return derive(self.checkpoint, {f"{layer}.weight": self._layer(layer) for layer in layers}, dropped)

    def _layer(self, layer: str) -> Derivation:
        is_packed = f"{layer}.weight_packed" in self.checkpoint.specs
        codes = self.spec(f"{layer}.weight_packed" if is_packed else f"{layer}.weight")
        if not is_packed and codes.dtype in FP8:
            return fp8_weight(self, f"{layer}.weight")
        if len(codes.shape) != 2 or codes.dtype not in ((torch.uint8, torch.int32) if is_packed else (torch.int8,)):
            raise self.refusal(f"the codes of {layer} are {codes}, which is no packing that qtool knows")
        rows, columns = codes.shape
        bits = 8
        if codes.dtype == torch.uint8:
            columns *= 2
        elif codes.dtype == torch.int32:
            self.spec(f"{layer}.weight_shape")
            columns = int(self.checkpoint.read(f"{layer}.weight_shape")[1])
            stated = {(group.get("weights") or {}).get("num_bits") for group in self.config["config_groups"].values()}
            fitting = [bits for bits in stated if bits and packed_words(columns, bits) == codes.shape[1]]
            if len(fitting) != 1:
                raise self.refusal(f"the config does not give the bit width of {layer}")
            bits = fitting[0]
        scales = self.spec(f"{layer}.weight_scale")
        scale_rows, groups = (*scales.shape, 1, 1)[:2]
        if len(scales.shape) > 2 or scale_rows not in (1, rows) or columns % groups:
            raise self.refusal(f"the scales of {layer} are {scales}, which does not match its weight")

        def dequantize(tensors: Tensors) -> Tensor:
            if codes.dtype == torch.uint8:
                return dequantize_fp4(*read_floats(tensors, columns))
            return read_integers(tensors, bits, columns).dequantize()

        return self.weight(f"{layer}.", _PARTS, (rows, columns), dequantize)
