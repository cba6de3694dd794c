"""llama.cpp's programs, as oracles."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from small_models import tokenizer

from qtool.inputs.builtin import builtin_text

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")

PROMPT = builtin_text("evaluation")[:200].strip()


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def last_logits(file, tmp_path, prompt=PROMPT, context=0, flags=()):
    """A `context` of 0 is the file's own."""
    place = tmp_path / "logits"
    flags = ["--save-logits", "--logits-output-dir", place, "--tensor-filter", "none", "--threads", 1, *flags]
    run("llama-debug", "--model", file, "--prompt", prompt, "--ctx-size", context, *flags)
    return torch.from_numpy(np.fromfile(place / f"llamacpp-{file.stem}.bin", np.float32))


def decoded_logits(file, tmp_path, prompt=PROMPT, context=0):
    """Runs a quantized file as it is, and returns its logits once llama.cpp's own decoder has widened it to fp32.

    llama.cpp rounds a quantized layer's inputs to 8 bits, unless a build with BLAS gets 32 tokens or more. With these
    models' outlier channels that moves the logits by up to 10%, and by far more where a router then chooses otherwise.
    """
    assert last_logits(file, tmp_path, prompt, context).isfinite().all()
    run("llama-quantize", "--allow-requantize", file, widened := tmp_path / "widened.gguf", "F32", 1)
    return last_logits(widened, tmp_path, prompt, context)


@torch.no_grad()
def distance(found, model):
    """From the model's logits after the same prompt, as a share of their size."""
    expected = model(tokenizer()(PROMPT, return_tensors="pt").input_ids, use_cache=False).logits[0, -1].float()
    return float((found - expected).norm() / expected.norm())


def printed(pattern, *arguments):
    """llama-embedding prints from a thread, which on a busy machine may lose a part of the output."""
    # By default it opens 256 sequences, and current builds assert that the model's context is at least as long.
    flags = ["--embd-normalize", -1, "--threads", 1, "--parallel", 2]
    tries = (run("llama-embedding", *flags, *arguments) for _ in range(10))
    return next(found for said in tries if (found := re.search(pattern, said)))[1]


def embeddings(file, prompt, *flags):
    """Not normalised."""
    as_a_list = ["--embd-output-format", "array"]
    return torch.tensor(
        json.loads(printed(r"(\[\[(?:-?\d+\.\d+,)*-?\d+\.\d+\]\])", "-m", file, "-p", prompt, *as_a_list, *flags))
    )


def score(file, query, document):
    return float(printed(r"rerank score 0: +(\S+) \[yes", "-m", file, "-p", f"{query}\t{document}"))


def allocation(file, context):
    """The bytes of llama.cpp's cache, and of its buffers, from its log. It reads only the file's header."""
    command = ["llama-fit-params", "-m", str(file), "-c", str(context), "--fit-print", "on", "--verbose"]
    logs = (subprocess.run(command, capture_output=True, errors="replace", timeout=120).stderr for _ in range(10))
    log = next(log for log in logs if "compute buffer size" in log)  # it may exit before its log thread has finished
    caches = re.findall(r"(?:llama_kv_cache|llama_memory_recurrent): size = +([\d.]+) MiB", log)
    buffers = [re.search(rf"{kind} buffer size = +([\d.]+) MiB", log)[1] for kind in ("compute", "output")]
    return tuple(sum(map(float, sizes)) * 2**20 for sizes in (caches, buffers))
