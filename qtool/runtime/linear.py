"""A linear layer whose weight stays packed."""

from torch import Tensor, nn

from qtool.numeric.packed import Packed


class PackedLinear(nn.Module):
    def __init__(self, packed: Packed, bias: Tensor | None) -> None:
        super().__init__()
        self.format, self.in_features, self.out_features = packed.format, packed.columns, len(packed.parts["codes"])
        for name, part in packed.parts.items():
            self.register_buffer(name, part)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        packed = Packed(self.format, self.in_features, dict(self.named_buffers()))
        return nn.functional.linear(input, packed.unpack().decode().to(input.dtype), self.bias)
