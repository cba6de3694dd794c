"""Run as a program on `FOLDER.logits` files: prints a line for each folder where transformers gives other logits."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)


@torch.no_grad()
def check(file):
    ids, expected = torch.load(file)
    model, info = loaded(file.with_suffix(""))
    assert not info["missing_keys"], f"missing {min(info['missing_keys'])}"
    if unexpected := set(info["unexpected_keys"]):
        assert unexpected <= set(loaded(file.with_name("source"))[1]["unexpected_keys"]), f"unused {min(unexpected)}"
    found = model(input_ids=ids, use_cache=False).logits.reshape_as(expected)
    found, expected = found.clamp(min=-1e4), expected.clamp(min=-1e4)
    assert (found - expected).norm() <= 1e-3 * expected[expected > -1e4].norm(), "other logits"


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        try:
            check(path)
        except Exception as error:
            print(json.dumps([path.parent.name, repr(error)[:200]]), flush=True)
