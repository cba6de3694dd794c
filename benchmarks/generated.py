"""Times qtool on a generated Llama, and prints a line of JSON for each job. It needs no network.

Random weights show time and memory, and say nothing of quality.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import qtool

_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "8b": _8B | {"vocab_size": 128256, "num_hidden_layers": 32},
    "small": _SMALL | {"vocab_size": 4096, "num_hidden_layers": 2},
}
MAIN_JOBS = {
    "fast, Q4_K_M": {"method": "fast", "gguf_type": "Q4_K_M", "no_eval": True},
    "default, Q4_K_M": {"gguf_type": "Q4_K_M", "no_eval": True},
}
JOBS = MAIN_JOBS | {
    "int4": {"method": "int4", "no_eval": True},
    "fp8-channel": {"method": "fp8-channel", "no_eval": True},
    "int4, evaluated": {"method": "int4"},
    "awq, nearest": {"method": "awq", "rounding": "nearest", "no_eval": True},
    "awq": {"method": "awq", "no_eval": True},
    "awq, without Triton": {"method": "awq", "no_eval": True},
}


def save_model(shape: str, blocks: int, folder: Path) -> None:
    """Writes a Llama with a token for each byte. Its blocks are copies of one, so that 8B weights take seconds."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = {token: index for index, token in enumerate([*alphabet, "th"])}
    bpe = Tokenizer(models.BPE(tokens, [("t", "h")]))  # GGUF needs a merge
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=bpe).save_pretrained(folder)
    config = transformers.LlamaConfig(**SHAPES[shape] | {"num_hidden_layers": 1})
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    tensors = {name: _random_weight(size) for name, size in shapes.items()}
    block = {name: tensors.pop(name) for name in shapes if ".layers.0." in name}
    copies = ({name.replace(".0.", f".{index}."): each for name, each in block.items()} for index in range(blocks))
    files = {}
    for index, shard in enumerate([tensors, *copies]):
        save_file(shard, folder / (file := f"model-{index:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.update({"num_hidden_layers": blocks, "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"})
    config.save_pretrained(folder)


def _random_weight(shape: torch.Size) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    rows = torch.randn(min(shape[0], 16384), shape[1]).mul_(0.02).bfloat16()  # a vocabulary repeats these
    return rows[torch.arange(shape[0]) % len(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--blocks", type=int, help="all of the shape's by default")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--only", action="append", choices=JOBS, metavar="JOB", help="fast and the default, if none")
    args = parser.parse_args()
    blocks = args.blocks or SHAPES[args.shape]["num_hidden_layers"]
    os.environ["QTOOL_CACHE_SIZE"] = "0"  # so that every job measures the model itself
    on_cuda = args.device.startswith("cuda")
    with tempfile.TemporaryDirectory() as scratch:
        save_model(args.shape, blocks, source := Path(scratch, "source"))
        for name in args.only or MAIN_JOBS:
            if "Triton" in name and not on_cuda:
                continue
            os.environ["QTOOL_TRITON"] = "0" if "Triton" in name else "1"
            if on_cuda:
                torch.cuda.reset_peak_memory_stats(args.device)
            flags = JOBS[name] | {"output": Path(scratch, "out"), "overwrite": True, "samples": args.samples}
            plan = qtool.quantize(source, device="meta", **flags)
            started = time.perf_counter()
            report = qtool.quantize(source, device=args.device, **flags)
            figures = {
                "job": name,
                "shape": args.shape,
                "blocks": blocks,
                "seconds": round(time.perf_counter() - started, 1),
                "micro_batch_tokens": report.run.micro_batch_tokens,
                "expected_seconds": plan.expected_seconds,
                "expected_host_bytes": plan.expected_peak_memory_bytes,
                "device_bytes": torch.cuda.max_memory_allocated(args.device) if on_cuda else None,
                "host_bytes_so_far": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
