"""llama.cpp's programs, as oracles."""

import json
import re
import shutil
import socket
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache

import numpy as np
import psutil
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


def log_until(marker, command):
    """Runs a program until it logs `marker`, then kills it and returns the log."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    log = ""
    with subprocess.Popen(list(map(str, command)), errors="replace", **pipes) as process:
        try:
            for line in process.stderr:
                log += line
                if marker in line:
                    return log
        finally:
            process.kill()
    raise AssertionError(f"{command[0]} ended with: {log[-2000:]}")


def start_up_log(file):
    """Returns llama-completion's log up to the sampler's settings. It drops queued lines on exit, so it must wait."""
    command = ["llama-completion", "-m", file, "-p", "a", "-no-cnv", "--interactive-first", "--verbose"]
    return log_until("sampler chain", command)


def embeddings(file, prompt, *flags):
    """Not normalised."""
    as_a_list = ["--embd-output-format", "array"]
    return torch.tensor(
        json.loads(printed(r"(\[\[(?:-?\d+\.\d+,)*-?\d+\.\d+\]\])", "-m", file, "-p", prompt, *as_a_list, *flags))
    )


def score(file, query, document):
    return float(printed(r"rerank score 0: +(\S+) \[yes", "-m", file, "-p", f"{query}\t{document}"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


@cache
def is_current():
    """True for a build whose server reserves one row of logits, which b9222 does not."""
    return "--load-mode" in run("llama-server", "--help")


@contextmanager
def a_gpu_over_rpc():
    """Yields the flags that give llama.cpp a second device, which is its own RPC server on loopback."""
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ggml-rpc-server", "-H", "127.0.0.1", "-p", str(port)], **quiet) as process:
        try:
            while process.poll() is None and not psutil.Process(process.pid).net_connections():
                time.sleep(0.05)
            yield ["--rpc", f"127.0.0.1:{port}"]
        finally:
            process.kill()


def allocation(file, flags):
    """Returns the bytes that llama-server logs for the weights, the cache and the buffers, on the CPU and over RPC."""
    command = ["llama-server", *flags, "-m", file, "--host", "127.0.0.1", "--port", free_port(), "--verbose"]
    command += ["--no-warmup", "--no-repack"]
    found = {"CPU": Counter(), "RPC": Counter()}
    parts = {"model": "weights", "KV": "cache", "RS": "cache", "compute": "buffers", "output": "buffers"}
    for line in log_until("reserve took", command).splitlines():
        if size := re.search(rf"(CPU|RPC)\S* +({'|'.join(parts)}) buffer size = +([\d.]+) MiB", line):
            found[size[1]][parts[size[2]]] += float(size[3]) * 2**20
    return found
