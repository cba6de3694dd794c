"""The recommendation model of the sharding tests. Run as a program, it is one rank."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import qtool
from qtool.storage.checkpoint import Checkpoint

PLAIN = [(187, 128), (844, 288), (310, 444), (870, 20), (704, 512)]
WEIGHTED = [(975, 316), (439, 612), (855, 284)]
TABLES = {f"plain{i}": shape for i, shape in enumerate(PLAIN)} | {f"weighted{i}": s for i, s in enumerate(WEIGHTED)}
BATCH = 256


def float_model():
    torch.manual_seed(0)
    bags = nn.ModuleDict({name: nn.EmbeddingBag(*shape, mode="sum") for name, shape in TABLES.items()})
    width = 551 + sum(columns for _, columns in TABLES.values())
    return nn.ModuleDict({"bags": bags, "dense": nn.Linear(984, 551), "top": nn.Linear(width, 21)})


def batch():
    torch.manual_seed(1)
    requests = {}
    for name, (rows, _) in TABLES.items():
        lengths = torch.randint(6, (BATCH,))
        indices = torch.randint(rows, (int(lengths.sum()),))
        requests[name] = (indices, lengths.cumsum(0) - lengths, *([torch.rand(len(indices))] * ("weighted" in name)))
    return torch.randn(BATCH, 984), requests


def predict(model, dense, pooled):
    return model["top"](torch.cat([model["dense"](dense), *pooled], 1))


def outputs(bags, requests):
    """Everything that a sharded module gives, with float and with int8 output."""
    floats, int8 = (qtool.shard_bags(bags, output=output)(requests) for output in ("float", "int8"))
    return {name: [floats[name], q.codes, q.scales, q.zeros, q.dequantize()] for name, q in int8.items()}


def error_of(sharded, requests):
    try:
        sharded(requests)
    except qtool.QtoolError as error:
        return str(error)


def main(rank, ranks, work):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (work / "meeting").as_uri(), timedelta(seconds=120), ranks, rank)
    read, own_read = [], Checkpoint.read
    Checkpoint.read = lambda self, name: read.append(name.partition(".")[0]) or own_read(self, name)
    _, requests = batch()
    sharded = qtool.shard_bags(work.parent / "tables")
    first = torch.tensor([0])
    result = {
        "read": set(read),
        "placement": sharded.placement,
        "out of range": error_of(sharded, requests | {"plain3": (torch.tensor([870]), first)}),
        "one rank wrong": error_of(sharded, {"plain0": (torch.tensor([0 if rank else -1]), first)}),
        "unequal": error_of(sharded, {"plain0": (first, first.repeat(rank + 1))}),
        "folder": outputs(work.parent / "tables", requests),
        "module": outputs(qtool.quantize_module(float_model()["bags"], "embedding-int8"), requests),
    }
    dist.destroy_process_group()
    torch.save(result | {"no group": error_of(sharded, requests)}, work / f"rank{rank}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
