"""Reads gpt-oss as it is published: stacked MoE experts in MXFP4, stored as `_blocks` and `_scales`."""

from functools import partial

import torch
from torch import Tensor

from qtool.numeric.packing import unpack_bits
from qtool.storage.checkpoint import Checkpoint, Spec
from qtool.storage.decoders.decoder import Decoder, dequantize_fp4, scale_values
from qtool.storage.derived import Derivation, derive


class Mxfp4Decoder(Decoder):
    scheme = "MXFP4"

    def decoded(self) -> Checkpoint:
        derivations = {}
        for stack in (name.removesuffix("_blocks") for name in self.checkpoint.specs if name.endswith("_blocks")):
            names = f"{stack}_blocks", f"{stack}_scales"
            blocks, scales = map(self.spec, names)
            is_bytes = blocks.dtype == scales.dtype == torch.uint8
            if not is_bytes or blocks.shape != (*scales.shape, 16) or len(blocks.shape) != 4:
                raise self.refusal(f"{stack} is {blocks}, which does not match its scales, {scales}")
            experts, outputs, groups = scales.shape
            read = partial(self._stack, stack)
            derivations[stack] = Derivation(names, Spec(self.float_dtype, (experts, 32 * groups, outputs)), read, read)
        return derive(self.checkpoint, derivations)

    def _stack(self, stack: str, expert: int | None = None) -> Tensor:
        scales = scale_values(self.checkpoint.read(f"{stack}_scales", expert))
        codes = unpack_bits(self.checkpoint.read(f"{stack}_blocks", expert).view(-1, 16), 4, 32)
        weight = dequantize_fp4(codes, scales.view(-1, 1)).view(*scales.shape[:-1], -1)
        return weight.mT.to(self.float_dtype).contiguous()
