"""Stores pickles of what a release's public functions return. Run it once for each release, and never again."""

import lzma
import pickle
from pathlib import Path

import torch
from torch import nn

import qtool

INPUT = torch.linspace(-1, 1, 32)[None]
INDICES = torch.tensor([[1, 4, 4]])


def released_objects(release):
    """By name: the object, and what it computed."""
    torch.manual_seed(0)
    found = {}
    for method in ("int4", "nf4", "fp6"):
        module = nn.Sequential(nn.Linear(32, 16))
        packed = qtool.quantize_module(module, method, group_size=32)
        found[f"module {method}"] = packed, packed(INPUT)
    bags = qtool.quantize_module(nn.ModuleDict({"songs": nn.EmbeddingBag(5, 4)}), "embedding-int8")
    found["bags"] = qtool.shard_bags(bags), bags["songs"](INDICES)
    tensor = qtool.quantize_tensor(INPUT, "fp8")
    found["tensor"] = tensor, tensor.dequantize()
    for folder in sorted(release.glob("gguf/model.gguf")):
        layer = qtool.load(folder.parent).float().model.layers[0].mlp
        found["module gguf"] = layer.up_proj, layer.up_proj(INPUT)
    return found


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(qtool.__version__)
    (folder / "objects.pickle.xz").write_bytes(lzma.compress(pickle.dumps(released_objects(folder))))
