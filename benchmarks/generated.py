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
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import qtool

SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "small": {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2},
}
JOBS = {
    "int4": {"method": "int4", "no_eval": True},
    "fp8-channel": {"method": "fp8-channel", "no_eval": True},
    "int4, evaluated": {"method": "int4"},
    "awq, nearest": {"method": "awq", "rounding": "nearest", "no_eval": True},
    "awq": {"method": "awq", "no_eval": True},
    "awq, without Triton": {"method": "awq", "no_eval": True},
}


def save_model(shape: str, blocks: int, folder: Path) -> None:
    """With a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bpe = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=bpe).save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=blocks, **SHAPES[shape])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--only", action="append", choices=JOBS, metavar="JOB")
    args = parser.parse_args()
    on_cuda = args.device.startswith("cuda")
    with tempfile.TemporaryDirectory() as scratch:
        save_model(args.shape, args.blocks, source := Path(scratch, "source"))
        for name in args.only or JOBS:
            if "Triton" in name and not on_cuda:
                continue
            os.environ["QTOOL_TRITON"] = "0" if "Triton" in name else "1"
            if on_cuda:
                torch.cuda.reset_peak_memory_stats(args.device)
            flags = JOBS[name] | {"output": Path(scratch, "out"), "overwrite": True, "samples": args.samples}
            plan = qtool.quantize(source, device="meta", **flags)
            started = time.perf_counter()
            qtool.quantize(source, device=args.device, **flags)
            figures = {
                "job": name,
                "shape": args.shape,
                "blocks": args.blocks,
                "seconds": round(time.perf_counter() - started, 1),
                "expected_seconds": plan.expected_seconds,
                "expected_host_bytes": plan.expected_peak_memory_bytes,
                "device_bytes": torch.cuda.max_memory_allocated(args.device) if on_cuda else None,
                "host_bytes_so_far": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
