"""compressed-tensors: packed and plain integers, FP8, MXFP8, MXFP4 and NVFP4, in any mix."""

from functools import partial

import torch
from torch import Tensor

from qtool.numeric.packing import packed_words, unpack_words
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import ACTIVATION_PARTS, Decoder, fp4_values, scale_values
from qtool.storage.decoders.fp8 import FP8, fp8_weight
from qtool.storage.derived import Derivation, derive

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


class CompressedTensorsDecoder(Decoder):
    scheme = "compressed-tensors"

    def applies(self) -> bool:
        return self.method == "compressed-tensors"

    def decoded(self) -> Checkpoint:
        self._check_config()
        derivations = {f"{layer}.weight": self._layer(layer) for layer in self.layers_with("weight_scale")}
        own_parts = [f"{layer}.{part}" for layer in self.layers_with("weight_scale") for part in _PARTS]
        unused = [name for name in self.checkpoint.specs if name.endswith(ACTIVATION_PARTS)]
        return derive(self.checkpoint, derivations, [*own_parts, *unused])

    def _check_config(self) -> None:
        for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
            if self.config.get(key):
                raise self.refusal(f"it has a {key}")
        for holder in (self.config, *(self.config.get("config_groups") or {}).values()):
            if holder.get("format") not in _FORMATS:
                raise self.refusal(f"its format is {holder['format']}")

    def _layer(self, layer: str) -> Derivation:
        names = [f"{layer}.{part}" for part in _PARTS]
        is_packed = f"{layer}.weight_packed" in self.checkpoint.specs
        codes = self.spec(f"{layer}.weight_packed" if is_packed else f"{layer}.weight")
        if not is_packed and codes.dtype in FP8:
            return fp8_weight(self, f"{layer}.weight")
        if len(codes.shape) != 2:
            raise self.refusal(f"{layer} is {codes}, and no matrix")
        rows, columns = codes.shape
        if is_packed and codes.dtype == torch.uint8:
            self._check_scales(layer, rows, 2 * columns)
            return self.weight(names, (rows, 2 * columns), partial(self._fp4, layer))
        if not is_packed and codes.dtype == torch.int8:
            self._check_scales(layer, rows, columns)
            return self.weight(names, codes.shape, partial(self._integers, layer, None, columns))
        if not is_packed or codes.dtype != torch.int32:
            raise self.refusal(f"{layer} is {codes}")
        self.spec(f"{layer}.weight_shape")
        words = columns
        columns = int(self.checkpoint.read(f"{layer}.weight_shape")[1])
        stated = {(group.get("weights") or {}).get("num_bits") for group in self.config["config_groups"].values()}
        fitting = [bits for bits in stated if bits and packed_words(columns, bits) == words]
        if len(fitting) != 1:
            raise self.refusal(f"the config does not tell the bits of {layer}")
        self._check_scales(layer, rows, columns)
        return self.weight(names, (rows, columns), partial(self._integers, layer, fitting[0], columns))

    def _check_scales(self, layer: str, rows: int, columns: int) -> None:
        scales = self.spec(f"{layer}.weight_scale")
        scale_rows, groups = (*scales.shape, 1, 1)[:2]
        if len(scales.shape) > 2 or scale_rows not in (1, rows) or columns % groups:
            raise self.refusal(f"the scales of {layer} are {scales}")

    def _part(self, layer: str, part: str) -> Tensor | None:
        name = f"{layer}.{part}"
        return self.checkpoint.read(name) if name in self.checkpoint.specs else None

    def _fp4(self, layer: str) -> Tensor:
        values = fp4_values(self.checkpoint.read(f"{layer}.weight_packed"))
        scales = scale_values(self.checkpoint.read(f"{layer}.weight_scale"))
        if (overall := self._part(layer, "weight_global_scale")) is not None:
            scales = scales / overall.float()
        return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)

    def _integers(self, layer: str, bits: int | None, columns: int) -> Tensor:
        """Packed codes and zero points are signed values plus half their range. `bits` is None for plain int8."""
        if bits:
            codes = unpack_words(self.checkpoint.read(f"{layer}.weight_packed"), bits, columns).float() - 2 ** (
                bits - 1
            )
        else:
            codes = self.checkpoint.read(f"{layer}.weight").float()
        scales = self.checkpoint.read(f"{layer}.weight_scale").float()
        scales = scales.view(-1, 1) if scales.dim() < 2 else scales
        groups = self._part(layer, "weight_g_idx")
        if groups is None or (groups < 0).any():
            groups = torch.arange(columns) // (columns // scales.shape[1])
        if (zeros := self._part(layer, "weight_zero_point")) is not None:
            if bits and zeros.dtype == torch.int32:
                zeros = unpack_words(zeros.T, bits, len(codes)).T.float() - 2 ** (bits - 1)
            codes -= zeros.float().reshape(scales.shape)[:, groups]
        return codes * scales[:, groups]
