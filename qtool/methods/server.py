"""The constraints that the inference engine puts on a model's scales."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from qtool.model.block import Block
from qtool.model.layers import fused_sets
from qtool.numeric.format import Format


class Server(NamedTuple):
    fused: Sequence[tuple[str, ...]] = ()
    """The sibling layers that the engine fuses into one matrix, by the last part of their names."""
    cached: Collection[str] = ()
    """The attention modules whose KV cache is in FP8."""
    scale_dtype: torch.dtype = torch.float32
    frozen: Collection[str] = ()
    """The keys of tensors that the output file stores in a form of its own, which a folded scale would not reach."""

    def with_shared_scales(self, formats: Mapping[str, Format], block: Block) -> dict[str, Format]:
        """Returns the formats with one global scale fixed for each set of fused layers, from the weights in `block`."""
        held = (key.removesuffix(".weight") for key in block.tensors)
        sharing = [name for name in held if name in formats and formats[name].shares_a_scale]
        fixed = dict(formats)
        for names in fused_sets(sharing, self.fused):
            peak = max(float(block.tensors[f"{name}.weight"].abs().max()) for name in names)
            fixed |= {name: formats[name].for_peak(peak) for name in names}
        return fixed
