"""A batch on this machine. Each job has a process, so that a crash costs that job alone."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from threading import Event

import torch

from qtool.batch.jobs_file import Job
from qtool.batch.results import Outcome
from qtool.common.progress import tracked


def run_here(jobs: Sequence[Job], at_once: int) -> list[Outcome]:
    pool = _Pool(min(at_once, len(jobs)), max(job.processes for job in jobs))
    with ThreadPoolExecutor(pool.size) as threads:
        futures = [threads.submit(pool.run, job) for job in jobs]
        try:
            for _, future in zip(tracked("Jobs", jobs), as_completed(futures), strict=True):
                future.result().announced()
        finally:
            pool.stopped.set()
    return [future.result() for future in futures]


def on_slot(job: Job, slot: int, gpus: int, cards_a_slot: int = 1) -> Job:
    """Jobs that name no one GPU take turns on them. A job's processes take its card and those after it."""
    if gpus == 0 or job.device not in ("auto", "cuda"):
        return job
    first_card = slot % max(1, gpus // cards_a_slot) * cards_a_slot
    return job.model_copy(update={"device": f"cuda:{first_card}"})


class _Pool:
    def __init__(self, size: int, cards_a_slot: int) -> None:
        self.size = size
        self.stopped = Event()
        self._cards_a_slot = cards_a_slot
        self._threads = max(1, torch.get_num_threads() // size)
        self._gpus = torch.cuda.device_count()
        self._slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(size):
            self._slots.put(slot)

    def run(self, job: Job) -> Outcome:
        slot = self._slots.get()
        try:
            if self.stopped.is_set():
                return Outcome.failure(job, "The batch was stopped.")
            return self._in_a_process(on_slot(job, slot, self._gpus, self._cards_a_slot))
        except OSError as error:
            return Outcome.failure(job, f"Its process could not be started ({error}). Run the batch again.")
        finally:
            self._slots.put(slot)

    def _in_a_process(self, job: Job) -> Outcome:
        # The output is named only so that `ps` shows which job this is.
        command = [sys.executable, "-P", "-m", "qtool.batch.worker", str(self._threads), str(job.output)]
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0) as process,
        ):
            assert process.stdin
            process.stdin.write(job.model_dump_json().encode() + b"\n")
            while process.poll() is None:
                if self.stopped.wait(0.1):
                    process.kill()
                    process.wait()
            log.seek(0)
            lines = log.read().strip().splitlines() or ["it said nothing"]
        if answer := next((line for line in reversed(lines) if line.startswith('{"ok":')), None):
            return Outcome.model_validate_json(answer)
        if process.returncode < 0:
            hint = " If memory ran out, lower --jobs." if process.returncode == -signal.SIGKILL else ""
            return Outcome.failure(
                job, f"Its process was killed by signal {-process.returncode}.{hint} A rerun resumes it."
            )
        return Outcome.failure(job, f"Its process crashed: {lines[-1][:300]}")
