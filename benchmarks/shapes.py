"""Checkpoints that exist only to be timed."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from qtool.storage.checkpoint import INDEX_FILE, Spec
from qtool.storage.shards import ShardWriter, lay_out, shard_index

_LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def with_depth(model: str, depth: int, folder: Path) -> Path:
    """The first blocks of a real model."""
    AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=depth).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def sparse_70b(tokenizer: str, folder: Path) -> Path:
    """Real headers, before holes in place of the weights."""
    config = LlamaConfig(**_LLAMA_70B)
    for part in (config, AutoTokenizer.from_pretrained(tokenizer)):
        part.save_pretrained(folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    specs = {name: Spec(torch.bfloat16, tuple(tensor.shape)) for name, tensor in tensors.items()}
    ShardWriter(folder, specs, lay_out(specs))
    (folder / INDEX_FILE).write_text(json.dumps(shard_index(specs, lay_out(specs))))
    return folder
