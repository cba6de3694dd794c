"""Collectives between the processes of one job. Every process must make the same calls in the same order."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from qtool.common.errors import MachineError, first_line

Value = TypeVar("Value")

# This can be long: a process that dies is noticed at once, by its closed connection.
_TIMEOUT = timedelta(days=1)


class ProcessGroupBroken(MachineError):
    """Raised when another process of the same job has ended."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    devices: Sequence[torch.device] = (torch.device("cpu"),)
    group: Any = None
    """The torch.distributed process group, or None for a job with a single process."""

    @classmethod
    def joined(cls, rendezvous_file: Path, rank: int, devices: Sequence[torch.device]) -> "ProcessGroup":
        """Joins a new Gloo group that listens only on this machine and leaves torch's default group alone."""
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        store = torch.distributed.FileStore(str(rendezvous_file), len(devices))  # type: ignore[attr-defined]
        return cls(rank, devices, gloo(store, rank, len(devices), options))

    @property
    def size(self) -> int:
        return len(self.devices)

    def shard(self, items: Sequence[Value]) -> Sequence[Value]:
        return items[self.rank :: self.size]

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        if self.group:
            for tensor in tensors:
                self._wait_for(self.group.allreduce([tensor]))

    def broadcast(self, value: Value | None) -> Value:
        """Returns rank 0's value in every process."""
        return self._broadcast_from(0, value)

    def all_gather(self, value: Value) -> list[Value]:
        return [self._broadcast_from(sender, value) for sender in range(self.size)]

    def total(self, count: int) -> int:
        """Returns the sum of an integer over all processes."""
        return sum(self.all_gather(count))

    def wait(self) -> None:
        self.all_reduce([torch.zeros(1)])

    def _broadcast_from(self, sender: int, value: Any) -> Any:
        if not self.group:
            return value
        written = io.BytesIO()
        if sender == self.rank:
            torch.save(value, written)
        length = torch.tensor([written.tell()])
        self._wait_for(self.group.broadcast(length, sender))
        content = written.getbuffer() if sender == self.rank else bytearray(int(length))
        self._wait_for(self.group.broadcast(torch.frombuffer(content, dtype=torch.uint8), sender))
        if sender == self.rank:
            return value
        device_map = {str(self.devices[sender]): str(self.devices[self.rank])}
        return torch.load(io.BytesIO(content), device_map, weights_only=False)

    def _wait_for(self, exchange: Any) -> None:
        try:
            exchange.wait()
        except RuntimeError as error:
            raise ProcessGroupBroken(f"The job's processes lost touch ({first_line(error)}). Run it again.") from error


SINGLE_PROCESS = ProcessGroup()
