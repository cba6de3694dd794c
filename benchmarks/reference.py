"""Times qtool on the reference task, in whole processes, and prints a row of docs/performance.md for each method.

    python benchmarks/reference.py --calib C4.txt --eval WIKITEXT.txt [METHOD ...] [--peer "COMMAND"]

Run it on a quiet machine. A peer's command is timed in the same way, once; its time is kept in the work folder.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QTOOL = [sys.executable, "-m", "qtool"]


def timed(command: list[str]) -> dict[str, float]:
    """Wall time and peak resident memory."""
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{shlex.join(command)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": time.monotonic() - started, "gigabytes": usage.ru_maxrss * unit / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=["int4", "awq --rounding nearest", "gptq", "awq"])
    parser.add_argument("--calib", required=True)
    parser.add_argument("--eval", required=True)
    parser.add_argument("--peer")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    if args.peer:
        kept = args.work / f"peer-{hashlib.sha256(args.peer.encode()).hexdigest()[:8]}.json"
        if not kept.exists():
            kept.write_text(json.dumps(timed(shlex.split(args.peer))))
        cost = json.loads(kept.read_text())
        print(f"| peer | | | | {cost['seconds']:.0f} s | {cost['gigabytes']:.2f} GB |")
    for method in args.methods:
        folder = str(args.work / method.replace(" ", ""))
        task = ["--group-size", "64", "--calib", args.calib, "--samples", "64", "--seq-len", "512", "--no-eval"]
        cost = timed(
            [
                *QTOOL,
                "quantize",
                MODEL,
                "--method",
                *method.split(),
                "--device",
                "cpu",
                *task,
                "-o",
                folder,
                "--overwrite",
            ]
        )
        verdict = subprocess.check_output([*QTOOL, "verify", folder, "--eval", args.eval, "--device", "cpu", "--json"])
        score = json.loads(verdict)["evaluation"]
        print(
            f"| qtool `{method}` | {score['kl']:.3f} | {score['top1']:.3f} | {score['ppl']:.2f} "
            f"| {cost['seconds']:.0f} s | {cost['gigabytes']:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
