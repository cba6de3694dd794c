"""AutoAWQ's GEMM layout."""

from functools import partial

from torch import Tensor

from qtool.numeric.packing import unpack_awq
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import derive

_PARTS = ("qweight", "qzeros", "scales")


class AwqDecoder(Decoder):
    scheme = "AWQ"

    def applies(self) -> bool:
        return self.method == "awq"

    def decoded(self) -> Checkpoint:
        kind = str(self.config.get("version") or self.config.get("format") or "gemm").lower()
        if (kind, self.config.get("bits", 4), self.config.get("zero_point", True)) != ("gemm", 4, True):
            raise self.refusal("it is not 4-bit GEMM with zero points")
        if scaled := self.layers_with("act.scales"):
            raise self.refusal(f"it scales the activations of {scaled[0]} as it runs")
        derivations = {}
        for layer in self.layers_with("qweight"):
            names = [f"{layer}.{part}" for part in _PARTS]
            (inputs, words), zeros, (groups, outputs) = (self.spec(name).shape for name in names)
            if outputs != 8 * words or zeros != (groups, words) or inputs % groups:
                raise self.refusal(f"the tensors of {layer} do not fit each other")
            derivations[f"{layer}.weight"] = self.weight(names, (outputs, inputs), partial(self._weight, names))
        return derive(self.checkpoint, derivations)

    def _weight(self, names: list[str]) -> Tensor:
        codes, zeros, scales = map(self.checkpoint.read, names)
        grouped = unpack_awq(codes).float().unflatten(1, (len(scales), -1))
        return ((grouped - unpack_awq(zeros)[..., None]) * scales.T.float()[..., None]).flatten(1)
