"""Open a quantized folder as a model whose weights stay packed."""

from pathlib import Path

import torch
from torch import nn

from qtool.devices import resolve_device
from qtool.errors import machine_faults
from qtool.model.block import cast_floats
from qtool.model.skeleton import empty_model, main_dtype
from qtool.numeric.packed import Packed
from qtool.outputs.written import Written
from qtool.runtime.linear import PackedLinear


@machine_faults()
def load(folder: str | Path, device: str | torch.device = "cpu") -> nn.Module:
    """The transformers model in `folder`, for any layout that qtool writes."""
    target = resolve_device(device)
    written = Written.open(Path(folder).expanduser())
    skeleton, checkpoint = written.skeleton, written.checkpoint
    floats = {name: checkpoint.specs[name] for name in skeleton.stored.values() if name not in written.packed}
    dtype = main_dtype(floats)
    model = empty_model(skeleton.model.config, dtype)
    tensors = {name: cast_floats(checkpoint.read(name), dtype) for name in floats}
    state = {key: tensors[name] for key, name in skeleton.stored.items() if name in tensors}
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    for name, (layer, _) in written.packed.items():
        bias = model.get_submodule(layer.name).bias
        model.set_submodule(layer.name, PackedLinear(Packed.of(written.quantized(name)), bias))
    return model.requires_grad_(False).to(target)
