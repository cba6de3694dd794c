"""gpt-oss as it is published: stacks of experts in MXFP4, as `_blocks` and `_scales`."""

from functools import partial

import torch
from torch import Tensor

from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder, fp4_values, scale_values
from qtool.storage.derived import derive


class Mxfp4Decoder(Decoder):
    scheme = "MXFP4"

    def applies(self) -> bool:
        return self.method == "mxfp4"

    def decoded(self) -> Checkpoint:
        derivations = {}
        for stack in (name.removesuffix("_blocks") for name in self.checkpoint.specs if name.endswith("_blocks")):
            blocks = self.spec(f"{stack}_blocks")
            scales = self.spec(f"{stack}_scales")
            if (
                {blocks.dtype, scales.dtype} != {torch.uint8}
                or blocks.shape != (*scales.shape, 16)
                or len(blocks.shape) != 4
            ):
                raise self.refusal(f"{stack} is {blocks}, with scales of {scales}")
            experts, outputs, groups = scales.shape
            whole = self.weight(
                [f"{stack}_blocks", f"{stack}_scales"], (experts, 32 * groups, outputs), partial(self._stack, stack)
            )
            derivations[stack] = whole.read_apart(partial(self._stack, stack))
        return derive(self.checkpoint, derivations)

    def _stack(self, stack: str, expert: int | None = None) -> Tensor:
        values = fp4_values(self.checkpoint.read(f"{stack}_blocks", expert))
        scales = scale_values(self.checkpoint.read(f"{stack}_scales", expert))
        return values.mul_(scales[..., None]).flatten(-2).mT.to(self.float_dtype)
