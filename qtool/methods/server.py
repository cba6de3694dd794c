"""What the program that will run the model asks of its scales."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from qtool.model.block import Block
from qtool.model.layers import fused_sets
from qtool.numeric.format import Format


class Server(NamedTuple):
    fused: Sequence[tuple[str, ...]] = ()
    """Siblings that it joins into one matrix, by the last part of their names."""
    cached: Collection[str] = ()
    """The attention modules whose keys and values it keeps in FP8."""
    scale_dtype: torch.dtype = torch.float32
    frozen: Collection[str] = ()
    """The keys of tensors that its file holds in a form of its own, which a folded scale would not reach."""

    def with_shared_scales(self, formats: Mapping[str, Format], block: Block) -> dict[str, Format]:
        """With the scale fixed that each set of joined layers shares, for the weights as `block` has them."""
        held = (key.removesuffix(".weight") for key in block.tensors)
        sharing = [name for name in held if name in formats and formats[name].shares_a_scale]
        fixed = dict(formats)
        for names in fused_sets(sharing, self.fused):
            peak = max(float(block.tensors[f"{name}.weight"].abs().max()) for name in names)
            fixed |= {name: formats[name].for_peak(peak) for name in names}
        return fixed
