"""Run as a program: scores quantized folders with transformers alone, and prints JSON."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def log_probabilities(folder, windows):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    faults = sorted([*info["missing_keys"], *info["unexpected_keys"]])
    return model.eval()(windows).logits[:, :-1].double().log_softmax(-1), faults


def score(source, folder, windows):
    (p, _), (q, faults) = log_probabilities(source, windows), log_probabilities(folder, windows)
    by_token = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    return {
        "faults": faults,
        "kl": by_token.mean().item(),
        "kl_median": by_token.median().item(),
        "kl_p99": by_token.quantile(0.99, interpolation="higher").item(),
        "kl_stderr": by_token.mean(1).std().item() / len(windows) ** 0.5,
        "top1": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "ppl": torch.nn.functional.nll_loss(q.transpose(1, 2), windows[:, 1:]).exp().item(),
        "float_ppl": torch.nn.functional.nll_loss(p.transpose(1, 2), windows[:, 1:]).exp().item(),
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    windows = torch.tensor(job["windows"])
    print(json.dumps({name: score(*folders, windows) for name, folders in job["cases"].items()}))
