"""Open a quantized folder as a module whose weights stay packed."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from transformers import GenerationConfig

from qtool.common.devices import resolve_device
from qtool.common.errors import machine_faults
from qtool.model.block import cast_floats
from qtool.model.serving import serve
from qtool.model.structure.architecture import empty_twin, mark_absent
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.mix_names import mix_named
from qtool.outputs.written import Written, has_model
from qtool.runtime.embedding import PackedEmbeddingBag, Pooling
from qtool.runtime.linear import PackedLinear
from qtool.runtime.replace import packed_module, tied_head
from qtool.storage.checkpoint import main_dtype


@machine_faults()
def load(
    folder: str | Path,
    device: str | torch.device = "cpu",
    *,
    trust_remote_code: bool = False,
    gguf_type: str | None = None,
) -> nn.Module:
    """The transformers model in `folder`, in any layout that qtool writes. Bare weights come as an `nn.ModuleDict`.

    Of a set of GGUF files it is the first, unless `gguf_type` names another.
    """
    target, variant = resolve_device(device), gguf_type and mix_named(gguf_type)
    return module_of(Written.open(Path(folder).expanduser(), trusted=trust_remote_code, variant=variant)).to(target)


def module_of(written: Written) -> nn.Module:
    module = _model(written) if has_model(written) else _bare_modules(written)
    return module.eval().requires_grad_(False)


def _model(written: Written[Skeleton]) -> nn.Module:
    checkpoint, skeleton = written.checkpoint, written.outline
    floats = {name: checkpoint.specs[name] for name in skeleton.stored.values() if name not in written.packed}
    dtype = main_dtype({name: floats[name] for key in skeleton.shapes if (name := skeleton.stored[key]) in floats})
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
            module, (holder, _) = model.get_submodule(layer.name), written.packed[name]
            bias = getattr(module, "bias", None)
            if layer.kind != "head" or holder == layer:
                model.set_submodule(layer.name, packed_module(module, layer, written.read_packed(name), dtype, bias))
            else:
                model.set_submodule(layer.name, tied_head(model.get_submodule(holder.name), bias))
    mark_absent(model, dtype, torch.device("cpu"))
    serve(model, skeleton.serving)
    with suppress(OSError):  # many models have no generation config
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model


def _bare_modules(written: Written) -> nn.Module:
    """The file's names as a tree. Tables become bags that sum."""
    root = nn.ModuleDict()
    floats = {name: written.checkpoint.read(name) for name in written.float_names}
    for name, (layer, _) in written.packed.items():
        packed, (parent, leaf) = written.read_packed(name), _place(root, layer.name)
        if layer.kind == "embedding":
            parent._modules[leaf] = PackedEmbeddingBag(packed, layer, torch.float32, None, Pooling())
        else:
            parent._modules[leaf] = PackedLinear(packed, layer, torch.float32, floats.pop(f"{layer.name}.bias", None))
    for name, tensor in floats.items():
        parent, leaf = _place(root, name)
        parent._buffers[leaf] = tensor
    return root


def _place(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    # Not through add_module, which refuses a table named "items" or "keys".
    *path, leaf = name.split(".")
    for part in path:
        child = root._modules.get(part)
        if child is None:
            child = root._modules[part] = nn.ModuleDict()
        root = child
    return root, leaf
