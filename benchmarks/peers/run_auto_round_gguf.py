"""auto-round's tuned GGUF, on the task's windows: 200 iterations, with the extension that it advises at 2 bits."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import task
from auto_round import AutoRound

args = task.arguments("Q2_K_S", "Q3_K_S", "Q4_K_S", "Q4_K_M")
tuner = AutoRound(
    args.model,
    scheme=f"GGUF:{args.method}",
    iters=200,
    enable_alg_ext=True,
    device_map="cpu",
    **task.auto_round_data(args),
)
with TemporaryDirectory() as scratch:
    tuner.quantize_and_save(scratch, format=f"gguf:{args.method.lower()}")
    (file,) = Path(scratch).rglob("*.gguf")
    shutil.move(file, args.output)
