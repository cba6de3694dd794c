"""qtool and its peers as commands that take one task, each peer in an environment of its own."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
TORCH = "torch==2.13.0"
PACKAGES = {
    "llm-compressor": ["llmcompressor==0.15.0"],
    "auto-round": ["auto-round==0.16.1", "compressed-tensors"],
    "bitsandbytes": ["bitsandbytes==0.50.2", "transformers", "accelerate"],
}


@dataclass(frozen=True)
class Contender:
    tool: str
    method: str
    """With any flags that go with it."""

    @property
    def name(self) -> str:
        return f"{self.tool} {self.method}"

    def command(self, model: str, task: list[str], output: Path, work: Path) -> list[str]:
        flags = [model, "--method", *self.method.split(), *task, "--output", str(output)]
        if self.tool == "qtool":
            return [sys.executable, "-m", "qtool", "quantize", *flags, "--device", "cpu", "--no-eval"]
        return [str(_environment(self.tool, work)), str(PEERS / f"run_{self.tool.replace('-', '_')}.py"), *flags]


def _environment(tool: str, work: Path) -> Path:
    """The Python of a peer's environment, which is made on first use."""
    folder = work / "environments" / tool
    python, finished = folder / "bin" / "python", folder / "finished"
    if not finished.exists():
        venv.create(folder, clear=True, with_pip=True)
        for packages in ([TORCH], [TORCH, *PACKAGES[tool]]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        finished.touch()
    return python
