"""auto-round with its default tuning, to asymmetric int4."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import task
from auto_round import AutoRound

args = task.arguments("default")
rows = task.windows(args.model, args.calib, args.samples, args.seq_len)
tuner = AutoRound(
    args.model,
    scheme="W4A16",
    sym=False,
    group_size=args.group_size,
    dataset=list(rows.split(8)),
    nsamples=args.samples,
    seqlen=args.seq_len,
    device_map="cpu",
)
# The same layout as the others. It lands in a subfolder that auto-round names.
with TemporaryDirectory() as scratch:
    tuner.quantize_and_save(scratch, format="llm_compressor")
    (folder,) = Path(scratch).iterdir()
    shutil.copytree(folder, args.output)
