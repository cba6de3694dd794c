"""Opens a quantized folder as a PyTorch module whose weights stay packed."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from qtool.common.devices import resolve_device
from qtool.common.errors import machine_faults
from qtool.evaluation.packed_model import packed_model
from qtool.outputs.gguf.mix_names import mix_named
from qtool.outputs.written import Written, has_model
from qtool.runtime.embedding import PackedEmbeddingBag, Pooling
from qtool.runtime.linear import PackedLinear


@machine_faults()
def load(
    folder: str | Path,
    device: str | torch.device = "cpu",
    *,
    trust_remote_code: bool = False,
    gguf_type: str | None = None,
) -> nn.Module:
    """Loads the transformers model in `folder`, in any layout that qtool writes. Bare weights give a `ModuleDict`.

    If the folder has several GGUF types, the first is loaded, unless `gguf_type` names another.
    """
    target = resolve_device(device)
    variant = gguf_type and mix_named(gguf_type)
    return module_of(Written.open(Path(folder).expanduser(), trusted=trust_remote_code, variant=variant)).to(target)


def module_of(written: Written) -> nn.Module:
    module = packed_model(written.with_a_float_cache()) if has_model(written) else _bare_modules(written)
    return module.eval().requires_grad_(False)


def _bare_modules(written: Written) -> nn.Module:
    """Builds nested `ModuleDict`s from a weights file's names. Embedding tables become sum-pooled bags."""
    root = nn.ModuleDict()
    floats = {name: written.checkpoint.read(name) for name in written.float_names}
    for name, (layer, _) in written.packed.items():
        packed = written.read_packed(name)
        parent, leaf = _parent_and_leaf(root, layer.name)
        if layer.kind == "embedding":
            parent._modules[leaf] = PackedEmbeddingBag(packed, layer, torch.float32, None, Pooling())
        else:
            parent._modules[leaf] = PackedLinear(packed, layer, torch.float32, floats.pop(f"{layer.name}.bias", None))
    for name, tensor in floats.items():
        parent, leaf = _parent_and_leaf(root, name)
        parent._buffers[leaf] = tensor
    return root


def _parent_and_leaf(root: Any, name: str) -> tuple[nn.Module, str]:
    # Not through add_module, which refuses an embedding table named "items" or "keys".
    *path, leaf = name.split(".")
    for part in path:
        root = root._modules.setdefault(part, nn.ModuleDict())
    return root, leaf
