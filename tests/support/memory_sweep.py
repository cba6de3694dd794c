"""The plan's estimate of memory beside the measured peak, for tiny models on long windows.

    python tests/support/memory_sweep.py [--method awq] [--seq-len 4096] [MODEL_TYPE...]

It exits 1 if an estimate is more than 15% under its peak.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import psutil
import tiny_configs
import transformers
from small_models import save, tokenizer

import qtool
import qtool.jobs.quantize.run  # once, before the forks
import qtool.numeric.kernels.on_cpu

LEAST_SHARE = 0.85


def measure(model_type, args, place, resident_before):
    """In a process of its own, whose peak is this run's."""
    # A fork starts without the libraries' pages, which a run from the command line would have.
    libraries = resident_before - psutil.Process().memory_info().rss
    try:
        source = save(tiny_configs.tiny_model(model_type, positions=args.seq_len), place / "source")
    except Exception:
        return
    flags = {"seq_len": args.seq_len, "samples": 2, "eval_samples": 1, "max_kl": 1e6, "device": "cpu"}
    try:
        report = qtool.quantize(source, args.method, place / "out", **flags)
    except qtool.InputError as error:
        print(f"| {model_type} | refused: {str(error)[:80]} | | |", flush=True)
        return
    estimate = report.expected_peak_memory_bytes
    peak = libraries + 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"| {model_type} | {estimate / 1e9:.2f} GB | {peak / 1e9:.2f} GB | {estimate / peak:.2f} |", flush=True)
    os._exit(estimate < LEAST_SHARE * peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    every = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser.add_argument("model_types", nargs="*", default=every)
    parser.add_argument("--method", default="int4")
    parser.add_argument("--seq-len", type=int, default=4096)
    args, failed = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer()
    print("| architecture | estimate | peak | ratio |\n|---|---|---|---|", flush=True)
    for name in args.model_types:
        with tempfile.TemporaryDirectory() as scratch:
            child = multiprocessing.get_context("fork").Process(
                target=measure, args=(name, args, Path(scratch), psutil.Process().memory_info().rss)
            )
            child.start()
            child.join()
        failed += [name] if child.exitcode else []
    sys.exit(f"Under the peak, or failed: {', '.join(failed)}" if failed else 0)
