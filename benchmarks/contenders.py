"""qtool and its peers as commands that take one task, each peer in an environment of its own."""

import hashlib
import shlex
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "benchmarks" / "peers"
TORCH = "torch==2.13.0"
PACKAGES = {
    "llm-compressor": ["llmcompressor==0.15.0"],
    "auto-round": ["auto-round==0.16.1", "compressed-tensors"],
    # The GGUF converters of these two take Granite 4's attention layers for Mamba ones with later transformers.
    "llama.cpp-converter": ["transformers<5", "sentencepiece", "requests"],
    "auto-round-gguf": ["auto-round==0.16.1", "transformers<5", "sentencepiece", "requests"],
    "bitsandbytes": ["bitsandbytes==0.50.2", "transformers", "accelerate"],
}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    """Resident, at the peak."""


# A child's peak starts at its parent's, so a fresh, small process does the starting.
_WATCHER = """
import resource, subprocess, sys, time
started = time.monotonic()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def timed(command: list) -> Cost:
    words = list(map(str, command))
    finished = subprocess.run([sys.executable, "-S", "-c", _WATCHER, *words], capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"{finished.stderr[-3000:]}\nFailed: {shlex.join(words)}")
    seconds, peak = map(float, finished.stdout.split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def digest(settings: object, *files: Path) -> str:
    return hashlib.sha256(repr(settings).encode() + b"".join(file.read_bytes() for file in files)).hexdigest()[:10]


def on_the_given_text_alone(method: str, folder: Path) -> list[str]:
    """The flags for a method with no built-in text blended in, so that qtool and a peer see the same tokens."""
    recipe = folder / f"{method}.yaml"
    recipe.write_text(f"{(ROOT / 'recipes' / recipe.name).read_text()}general_text: 0\n")
    return ["--recipe", str(recipe)]


@dataclass(frozen=True)
class Contender:
    tool: str
    method: str
    """With any flags that go with it."""

    @property
    def name(self) -> str:
        return f"{self.tool} {self.method}"

    def place(self, work: Path, model: str, task: list[str], calib: Path) -> Path:
        """The folder for its results on a task. qtool's is a new one whenever its source has changed."""
        code = sorted([*ROOT.glob("qtool/**/*.py"), *ROOT.glob("recipes/*")]) if self.tool == "qtool" else []
        place = work / f"{self.name.replace(' ', '_')}-{digest([model, task], calib, *code)}"
        place.mkdir(parents=True, exist_ok=True)
        return place

    def produce(self, place: Path, model: str, task: list[str]) -> Cost:
        """Writes `place / "model"`, whole or not at all."""
        folder = place / "model"
        partial = place / "partial"
        for old in (folder, partial):
            shutil.rmtree(old, ignore_errors=True)
        cost = timed(self._command(model, task, partial, place.parent))
        partial.rename(folder)
        return cost

    def _command(self, model: str, task: list[str], output: Path, work: Path) -> list[str]:
        flags = [model, "--method", *self.method.split(), *task, "--output", str(output)]
        if self.tool == "qtool":
            flags[1:3] = on_the_given_text_alone(flags[2], output.parent)
            return [sys.executable, "-m", "qtool", "quantize", *flags, "--device", "cpu", "--no-eval"]
        return [str(environment(self.tool, work)), str(PEERS / f"run_{self.tool.replace('-', '_')}.py"), *flags]


def environment(tool: str, work: Path) -> Path:
    """The Python of a peer's environment, which is made on first use."""
    folder = work / "environments" / tool
    python = folder / "bin" / "python"
    finished = folder / "finished"
    if not finished.exists():
        venv.create(folder, clear=True, with_pip=True)
        for packages in ([TORCH], [TORCH, *PACKAGES[tool]]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        finished.touch()
    return python
