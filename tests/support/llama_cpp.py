"""llama.cpp's programs, as oracles."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from qtool.inputs.text import builtin_text

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")

PROMPT = builtin_text("evaluation")[:200].strip()


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def last_logits(file, tmp_path, prompt=PROMPT):
    place = tmp_path / "logits"
    flags = ["--save-logits", "--logits-output-dir", place, "--tensor-filter", "none", "--threads", 1]
    run("llama-debug", "--model", file, "--prompt", prompt, *flags)
    return torch.from_numpy(np.fromfile(place / f"llamacpp-{file.stem}.bin", np.float32))


def embeddings(file, prompt, *flags):
    """Not normalised."""
    said = run(
        "llama-embedding", "-m", file, "-p", prompt, "--embd-normalize", -1, "--embd-output-format", "json", *flags
    )
    return torch.tensor([each["embedding"] for each in json.loads(said)["data"]])


def score(file, query, document):
    said = run("llama-embedding", "-m", file, "-p", f"{query}\t{document}", "--embd-normalize", -1)
    return float(re.search(r"rerank score 0: +([\d.]+) \[yes", said)[1])
