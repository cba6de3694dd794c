"""Creates a job's activation stores: on the device, in host memory or on disk."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from qtool.model.streaming.spilled import SpilledStore
from qtool.model.streaming.store import ActivationStore
from qtool.planning.plan import Execution


@dataclass(frozen=True)
class Stores:
    execution: Execution
    scratch: Path

    def new(self) -> ActivationStore:
        """Returns a store on the device, in host memory or on disk, wherever the plan found room."""
        if self.execution.memory.stays_on_device:
            return ActivationStore(device=self.execution.device)
        return self.on_disk() if self.execution.memory.spills else ActivationStore()

    def on_disk(self) -> ActivationStore:
        """Returns a store on disk if possible, for data that grows with the model's depth."""
        if not self.execution.memory.fits_in_files:
            return ActivationStore()
        self.scratch.mkdir(parents=True, exist_ok=True)
        return SpilledStore(Path(tempfile.mkdtemp(dir=self.scratch), "activations"))
