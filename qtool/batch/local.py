"""Runs a batch on this machine, one process for each job, so that a crash fails only that job."""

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
    size = min(at_once, len(jobs))
    threads = max(1, torch.get_num_threads() // size)
    gpus = torch.cuda.device_count()
    gpus_per_slot = max(job.processes for job in jobs)
    stopped = Event()
    slots: SimpleQueue[int] = SimpleQueue()
    for slot in range(size):
        slots.put(slot)

    def run(job: Job) -> Outcome:
        slot = slots.get()
        try:
            if stopped.is_set():
                return Outcome.failure(job, "The batch was stopped.")
            return _run_in_a_process(on_slot(job, slot, gpus, gpus_per_slot), threads, stopped)
        except OSError as error:
            return Outcome.failure(job, f"Its process could not be started ({error}). Run the batch again.")
        finally:
            slots.put(slot)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, job) for job in jobs]
        try:
            for _, future in zip(tracked("Jobs", jobs), as_completed(futures), strict=True):
                future.result().announced()
        finally:
            stopped.set()
    return [future.result() for future in futures]


def on_slot(job: Job, slot: int, gpus: int, gpus_per_slot: int = 1) -> Job:
    """Assigns GPUs round-robin to a job that names none. Its processes use that GPU and the following ones."""
    if gpus == 0 or job.device not in ("auto", "cuda"):
        return job
    first_gpu = slot % max(1, gpus // gpus_per_slot) * gpus_per_slot
    return job.model_copy(update={"device": f"cuda:{first_gpu}"})


def _run_in_a_process(job: Job, threads: int, stopped: Event) -> Outcome:
    # The output is named only so that `ps` shows which job this is.
    command = [sys.executable, "-P", "-m", "qtool.batch.worker", str(threads), str(job.output)]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0) as process,
    ):
        assert process.stdin
        process.stdin.write(job.model_dump_json().encode() + b"\n")
        while process.poll() is None:
            if stopped.wait(0.1):
                process.kill()
                process.wait()
        log.seek(0)
        lines = log.read().strip().splitlines() or ["it printed no error"]
    if answer := next((line for line in reversed(lines) if line.startswith('{"ok":')), None):
        return Outcome.model_validate_json(answer)
    if process.returncode < 0:
        hint = " If memory ran out, lower --jobs." if process.returncode == -signal.SIGKILL else ""
        cause = f"Its process was killed by signal {-process.returncode}.{hint}"
        return Outcome.failure(job, f"{cause} A rerun resumes it.")
    return Outcome.failure(job, f"Its process crashed: {lines[-1][:300]}")
