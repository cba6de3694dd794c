"""Loads a quantized checkpoint as a model whose weights stay packed."""

import torch
from torch import nn

from qtool.model.block import cast_floats
from qtool.model.serving import serve
from qtool.model.streaming.whole import filled_twin
from qtool.model.structure.architecture import mark_absent
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.runtime.replace import forbid_saving, packed_module, tied_head
from qtool.storage.checkpoint import main_dtype


def packed_model(written: Written[Skeleton], dtype: torch.dtype | None = None) -> nn.Module:
    """Builds a model with packed layers. It computes in `dtype`, by default that of its float weights."""
    checkpoint = written.checkpoint
    skeleton = written.outline
    floats = {name: checkpoint.specs[name] for name in skeleton.stored.values() if name not in written.packed}
    parameters = {name: floats[name] for key in skeleton.shapes if (name := skeleton.stored[key]) in floats}
    dtype = dtype or main_dtype(parameters)

    def read(key: str) -> torch.Tensor:
        tensor = checkpoint.read(skeleton.stored[key])
        return cast_floats(tensor, dtype) if key in skeleton.shapes else tensor

    model = filled_twin(skeleton.holding(floats), read, checkpoint.folder, dtype)
    for layer in skeleton.layers.values():
        if (name := skeleton.stored[layer.weight_key]) in written.packed:
            module = model.get_submodule(layer.name)
            holder, _ = written.packed[name]
            bias = getattr(module, "bias", None)
            if layer.kind != "head" or holder == layer:
                model.set_submodule(layer.name, packed_module(module, layer, written.read_packed(name), dtype, bias))
            else:
                model.set_submodule(layer.name, tied_head(model.get_submodule(holder.name), bias))
    mark_absent(model, dtype, torch.device("cpu"))
    serve(model, skeleton.serving)
    forbid_saving(model)
    return model
