"""Stacks of weight matrices, which are the unit of rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.numeric.format import Format


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, such as the same layer of several experts. A dense layer is a stack of one."""

    names: Sequence[str]
    weights: Tensor
    """The weights as [matrices, outputs, inputs], in the block's dtype. A stage must not change them in place."""
    formats: Sequence[Format]
    """Each matrix's number format. All have the same levels and the same groups."""

    @classmethod
    def of(cls, block: Block, layers: Sequence[Layer], formats: Mapping[str, Format]) -> "Stack":
        matrices = [layer.oriented(block.tensors[layer.weight_key]).detach() for layer in layers]
        return cls([layer.name for layer in layers], stacked(matrices), [formats[layer.name] for layer in layers])

    def matrix(self, index: int) -> Tensor:
        """Returns one matrix in fp32, as `Format.fit` takes it."""
        return self.weights[index].float().contiguous()


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Stacks matrices, without a copy if there is only one."""
    return matrices[0][None] if len(matrices) == 1 else torch.stack(list(matrices))
