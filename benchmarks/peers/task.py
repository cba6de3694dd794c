"""The command line that every peer's script takes, and the windows of text that qtool would take from a file."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer


def arguments(*methods: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--method", choices=methods, required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--calib", type=Path, required=True)
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    return parser.parse_args()


def auto_round_data(args: argparse.Namespace) -> dict[str, object]:
    """Returns the arguments that give `AutoRound` the task's windows, 8 at a time."""
    rows = windows(args.model, args.calib, args.samples, args.seq_len)
    return {"dataset": list(rows.split(8)), "nsamples": args.samples, "seqlen": args.seq_len}


def windows(model: str, text: Path, count: int, length: int) -> torch.Tensor:
    encode = AutoTokenizer.from_pretrained(model)
    ids = torch.tensor(encode(text.read_text("utf-8-sig"), add_special_tokens=False, verbose=False).input_ids)
    if len(ids) < count * length:
        raise SystemExit(f"{text} has {len(ids)} tokens, too few for {count} windows of {length}.")
    every = ids.unfold(0, length, length)
    return every[:: len(every) // count][:count]
