"""Decoding speed and weight memory of a quantized folder under `qtool.load`, beside its float model.

    python benchmarks/decode.py FLOAT_MODEL FOLDER...

The models take turns, so that a busy moment of the machine costs each of them alike.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qtool


def tokens_a_second(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> float:
    started = time.perf_counter()
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=count, max_new_tokens=count, do_sample=False
    )
    return count / (time.perf_counter() - started)


def held_bytes(model: torch.nn.Module) -> int:
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("float_model")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    prompt = AutoTokenizer.from_pretrained(args.float_model)("Once upon a time", return_tensors="pt").input_ids
    dtypes = {"float, bf16": torch.bfloat16, "float, fp32": torch.float32}
    models = {
        name: AutoModelForCausalLM.from_pretrained(args.float_model, dtype=dtype) for name, dtype in dtypes.items()
    }
    models |= {folder: qtool.load(folder) for folder in args.folders}
    rates: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(args.rounds + 1):
        for name, model in models.items():
            rates[name].append(tokens_a_second(model, prompt, args.tokens))
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}  # the first round warms up
    baseline = max(medians[name] for name in dtypes)
    for name, model in models.items():
        stored = sum(path.stat().st_size for path in Path(name).glob("*.safetensors"))
        held = held_bytes(model)
        size = f"{held / 1e6:.0f} MB" + (f", {held / stored:.2f}x the file" if stored else "")
        print(f"| {name} | {medians[name]:.1f} | {medians[name] / baseline:.2f}x | {size} |")


if __name__ == "__main__":
    main()
