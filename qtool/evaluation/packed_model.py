"""A written model that runs with its weights packed."""

from contextlib import suppress

import torch
from torch import nn
from transformers import GenerationConfig

from qtool.model.block import cast_floats
from qtool.model.serving import serve
from qtool.model.structure.architecture import empty_twin, mark_absent
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.runtime.replace import forbid_saving, packed_module, tied_head
from qtool.storage.checkpoint import main_dtype


def packed_model(written: Written[Skeleton], dtype: torch.dtype | None = None) -> nn.Module:
    """It computes in `dtype`, which by default is that of its float weights."""
    checkpoint = written.checkpoint
    skeleton = written.outline
    floats = {name: checkpoint.specs[name] for name in skeleton.stored.values() if name not in written.packed}
    dtype = dtype or main_dtype(
        {name: floats[name] for key in skeleton.shapes if (name := skeleton.stored[key]) in floats}
    )
    model = empty_twin(skeleton.model, dtype)
    tensors = {name: checkpoint.read(name) for name in floats}
    parameters: dict[str, nn.Parameter] = {}  # one for each stored tensor, which keeps tied ones tied
    for key, name in skeleton.stored.items():
        if name in tensors:
            if key in skeleton.shapes and name not in parameters:
                parameters[name] = nn.Parameter(cast_floats(tensors[name], dtype), requires_grad=False)
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameters.get(name, tensors[name]))
    for layer in skeleton.layers.values():
        if (name := skeleton.stored[layer.weight_key]) in written.packed:
            module = model.get_submodule(layer.name)
            (holder, _) = written.packed[name]
            bias = getattr(module, "bias", None)
            if layer.kind != "head" or holder == layer:
                model.set_submodule(layer.name, packed_module(module, layer, written.read_packed(name), dtype, bias))
            else:
                model.set_submodule(layer.name, tied_head(model.get_submodule(holder.name), bias))
    mark_absent(model, dtype, torch.device("cpu"))
    serve(model, skeleton.serving)
    forbid_saving(model)
    with suppress(OSError):  # many models have no generation config
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model
