"""Checkpoints that exist only to be timed."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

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
WIDE_BLOCKS = {
    "8B": ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "30B mixture": (
        "qwen3_moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
}
"""The widths of Llama 3.1 8B and of Qwen3-30B-A3B."""
_VOCABULARY = 8192


def wide_block(name: str, tokenizer: str, text: Path, folder: Path, blocks: int = 1) -> Path:
    """Saves blocks of random weights. Their vocabulary is small, and is learnt from `text`."""
    learnt = AutoTokenizer.from_pretrained(tokenizer).train_new_from_iterator(
        [text.read_text("utf-8-sig")], _VOCABULARY
    )
    learnt.save_pretrained(folder)
    model_type, widths = WIDE_BLOCKS[name]
    common = {"num_hidden_layers": blocks, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=_VOCABULARY, **common, **widths)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # A router must see each token's own embedding above attention's output, or it uses few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    return folder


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
