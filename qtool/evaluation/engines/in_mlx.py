"""Runs an MLX folder in mlx-lm, in a process of its own."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from qtool.evaluation.engines.engine import (
    LISTED_TOKENS,
    TIMED_TOKENS,
    Engine,
    EngineFailed,
    NotChecked,
    Observed,
    Probe,
)
from qtool.outputs.runners import Launch, MlxLm
from qtool.storage.checkpoint import CONFIG_FILE, read_json

_WORKER = Path(__file__).with_name("mlx_worker.py")
_NOT_THE_FILES_FAULT = ("ImportError", "ModuleNotFoundError", "MemoryError", "Model type", "alloc")


class MlxLmProcess(Engine):
    name = MlxLm.name
    logits_dtype = torch.bfloat16

    @staticmethod
    def why_missing() -> str | None:
        return None if find_spec("mlx_lm") else "mlx-lm is not installed"

    @staticmethod
    def observe(weights: Path, launch: Launch | None, probe: Probe, seconds: float) -> Observed:
        if "model_file" in read_json(weights.parent / CONFIG_FILE):
            raise NotChecked("mlx-lm would run the folder's own Python code")
        request = probe._asdict() | {
            "folder": str(weights.parent),
            "kv_bits": launch.cache.bits if launch and launch.cache else None,
            "max_kv_size": launch.context if launch and not launch.cache else None,
            "listed_tokens": LISTED_TOKENS,
            "timed_tokens": TIMED_TOKENS,
        }
        command = [sys.executable, "-P", str(_WORKER)]
        try:
            done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise NotChecked(f"mlx-lm took more than {seconds:.0f} s") from error
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"its exit code is {done.returncode}"])[-1][:200]
            if done.returncode == -9 or any(sign in cause for sign in _NOT_THE_FILES_FAULT):
                raise NotChecked(f'mlx-lm says "{cause}"')
            raise EngineFailed(cause)
        found = Observed(**json.loads(done.stdout.splitlines()[-1]))
        return found._replace(predictions=[dict(pairs) for pairs in found.predictions])
