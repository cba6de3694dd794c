"""Pools a batch from quantized tables that are spread over the ranks.

qtool quantize tables.safetensors --method embedding-int8 -o tables
torchrun --standalone --nproc-per-node 3 examples/shard_bags.py tables
"""

import sys

import torch
import torch.distributed as dist

import qtool

dist.init_process_group("gloo")
rank = dist.get_rank()

bags = qtool.shard_bags(sys.argv[1])  # this rank reads its own tables only
print(f"rank {rank} holds {[table for table, owner in bags.placement.items() if owner == rank]}\n", end="")

# Two bags from each table: rows 0 and 1, then row 1 alone. Every rank sends the same request.
pooled = bags({table: (torch.tensor([0, 1, 1]), torch.tensor([0, 2])) for table in bags.placement})
if rank == 0:
    for table, sums in pooled.items():
        print(f"{table}: {list(sums.shape)}\n", end="")
dist.destroy_process_group()
