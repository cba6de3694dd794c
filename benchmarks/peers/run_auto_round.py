"""auto-round with the steps of its default or its best recipe, on the task's windows, to asymmetric int4."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import task
from auto_round import AutoRound

STEPS = {"default": 200, "best": 1000}

args = task.arguments(*STEPS)
tuner = AutoRound(
    args.model,
    scheme="W4A16",
    sym=False,
    iters=STEPS[args.method],
    group_size=args.group_size,
    device_map="cpu",
    **task.auto_round_data(args),
)
# The same layout as the others. It lands in a subfolder that auto-round names.
with TemporaryDirectory() as scratch:
    tuner.quantize_and_save(scratch, format="llm_compressor")
    (folder,) = Path(scratch).iterdir()
    shutil.copytree(folder, args.output)
