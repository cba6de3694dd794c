"""Starts and stops the worker processes of a job with `--processes`."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from qtool.common.devices import devices_from, using_threads
from qtool.common.errors import MachineError
from qtool.common.process_group import SINGLE_PROCESS, ProcessGroup, ProcessGroupBroken
from qtool.jobs.quantize.block_loop import Work
from qtool.jobs.quantize.stores import Stores
from qtool.schema.options import QuantizeOptions
from qtool.storage.source import Source

_SECONDS_TO_END = 10


@dataclass(frozen=True)
class Orders:
    source: str
    revision: str | None
    adapter: str | None
    identity: object
    options: QuantizeOptions
    work: Work
    stores: Stores
    meeting_place: Path
    devices: list[torch.device]
    threads: int
    rank: int


@contextmanager
def process_group_for(source: Source, options: QuantizeOptions, stores: Stores, work: Work) -> Iterator[ProcessGroup]:
    """Starts the workers and yields their process group, with this process as rank 0. Raises any worker's error."""
    size = min(stores.execution.processes, len(work.data.batches)) if work.data else 1
    if size == 1:
        yield SINGLE_PROCESS
        return
    devices = devices_from(stores.execution.device, size)
    threads = max(1, torch.get_num_threads() // size)
    command = [sys.executable, "-P", "-m", "qtool.jobs.quantize.helper"]  # -P: import nothing from the working folder
    helpers = []
    with ExitStack() as stack:
        meeting_place = Path(stack.enter_context(tempfile.TemporaryDirectory()), "addresses")
        for _ in range(1, size):
            helper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(helper.kill)
            helpers.append(helper)
        for rank, helper in enumerate(helpers, 1):
            own_stores = replace(stores, execution=replace(stores.execution, device=devices[rank]))
            model = source.name, source.revision, source.adapter, source.identity
            orders = Orders(*model, options, work, own_stores, meeting_place, devices, threads, rank)
            assert helper.stdin
            with suppress(BrokenPipeError):  # its reply will say that it has ended
                helper.stdin.write(pickle.dumps(orders))
                helper.stdin.flush()
        for helper in helpers:
            if error := _reply(helper):
                raise error
        try:
            with using_threads(threads):
                yield ProcessGroup.joined(meeting_place, 0, devices)
        except ProcessGroupBroken as broken:
            raise _first_fault(helpers) or broken from None


def _reply(helper: "subprocess.Popen[bytes]") -> Exception | None:
    assert helper.stdout
    try:
        return pickle.load(helper.stdout)
    except EOFError:
        if not (code := helper.wait()):
            return None
        advice = "The same command resumes. If memory ran out, lower --processes."
        return MachineError(f"One of the job's processes ended with code {code}. {advice}")


def _first_fault(helpers: list["subprocess.Popen[bytes]"]) -> Exception | None:
    for helper in helpers:
        with suppress(subprocess.TimeoutExpired):
            helper.wait(_SECONDS_TO_END)
            if error := _reply(helper):
                return error
    return None
