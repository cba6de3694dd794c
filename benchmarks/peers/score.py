"""Scores a folder against its float model, in fp32, with stock transformers and none of qtool. Prints JSON."""

import argparse
import json
from pathlib import Path

import task
import torch
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("text", type=Path)
parser.add_argument("windows", type=int)
parser.add_argument("length", type=int)
args = parser.parse_args()

torch.set_grad_enabled(False)
exact = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
layout = json.loads((args.folder / "config.json").read_text())["quantization_config"].get("format", "")
unpacked_in = torch.bfloat16 if layout.startswith(("nvfp4", "mx")) else torch.float32
rounded, loading = AutoModelForCausalLM.from_pretrained(args.folder, dtype=unpacked_in, output_loading_info=True)
if loading["missing_keys"]:
    raise SystemExit(f"{args.folder} has no weights for {min(loading['missing_keys'])}.")
if unpacked_in != torch.float32:  # the first pass unpacks, which for these works only in bf16
    rounded(torch.zeros(1, 1, dtype=torch.long))
    torch.nn.Module.float(rounded)
scores = []
for window in task.windows(args.model, args.text, args.windows, args.length):
    p, q = (model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for model in (exact, rounded))
    agreement = p.argmax(-1).eq(q.argmax(-1)).float().mean()
    scores.append([kl_div(q, p, reduction="batchmean", log_target=True), agreement, nll_loss(q, window[1:])])
kl, top1, loss = torch.tensor(scores).mean(0)
size = sum(file.stat().st_size for file in args.folder.glob("*.safetensors"))
print(json.dumps({"kl": float(kl), "top1": float(top1), "ppl": float(loss.exp()), "bytes": size}))
