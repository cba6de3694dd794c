"""The processes that share one job. All of them must call each method that exchanges data, in the same order."""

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

_TIMEOUT = timedelta(days=1)
"""A process that dies is noticed at once, by its closed connection."""


class ProcessGroupBroken(MachineError):
    """Another of the processes has ended."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    devices: Sequence[torch.device] = (torch.device("cpu"),)
    group: Any = None
    """None for a process that works alone."""

    @classmethod
    def joined(cls, rendezvous_file: Path, rank: int, devices: Sequence[torch.device]) -> "ProcessGroup":
        """In a group of its own, which leaves the caller's default one alone and listens only on this machine."""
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
        """Each becomes the sum of every process's."""
        if self.group:
            for tensor in tensors:
                self._wait_for(self.group.allreduce([tensor]))

    def broadcast(self, value: Value | None) -> Value:
        """The first process's value."""
        return self._broadcast_from(0, value)

    def all_gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        return [self._broadcast_from(sender, value) for sender in range(self.size)]

    def total(self, count: int) -> int:
        """The sum of every process's."""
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
