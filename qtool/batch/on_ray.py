"""Runs a batch as Ray tasks. A job whose worker is lost is retried, on another node if its own is gone."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qtool.batch.cluster import Slot, check_nodes, cluster_slots, connected
from qtool.batch.jobs_file import Job
from qtool.batch.results import Outcome
from qtool.batch.worker import work
from qtool.common.errors import QtoolError
from qtool.common.libraries import set_up_libraries
from qtool.common.progress import tracked

_RETRIES = 3
_LOCK_SECONDS = 120
"""Seconds to wait for an output's lock, which a network file system is slow to free after a node is lost."""


class JobNeeds(NamedTuple):
    memory: int
    shards: int
    """The number of weight shards that separate workers can write, or 0 if the job cannot be split."""


def run_on_ray(jobs: Sequence[Job], address: str, at_once: int | None) -> list[Outcome]:
    with connected(address) as nodes:
        placed = [_with_absolute_paths(job) for job in jobs]
        check_nodes(nodes, (job.output for job in placed))
        scheduler = _Scheduler(placed, cluster_slots(nodes, at_once), at_once or len(nodes))
        outcomes: dict[int, Outcome] = {}
        for _ in tracked("Jobs", jobs):
            index, outcome = scheduler.next_outcome()
            as_given = {"source": jobs[index].source, "output": str(jobs[index].output)}
            outcomes[index] = outcome.model_copy(update=as_given).announced()
    return [outcomes[index] for index in range(len(jobs))]


class _Scheduler:
    """Gives each job the largest free slot that suits it. A Ray task asks for its cores before it has a node."""

    def __init__(self, jobs: Sequence[Job], slots: list[Slot], at_once: int) -> None:
        import ray

        self._jobs = jobs
        self._slots = slots
        self._at_once = at_once
        self._needs: dict[int, JobNeeds] = {}
        self._queued: list[int] = []
        self._running: dict[int, Slot] = {}
        estimate = ray.remote(num_cpus=1, max_retries=_RETRIES)(_job_needs)
        self._awaited = {estimate.remote(job): index for index, job in enumerate(jobs)}

    def next_outcome(self) -> tuple[int, Outcome]:
        import ray

        while True:
            if failed := self._start_queued_jobs():
                return failed
            (ready,), _later = ray.wait(list(self._awaited))
            index = self._awaited.pop(ready)
            slot = self._running.pop(index, None)
            try:
                answer = ray.get(ready)
            except ray.exceptions.RayError as error:
                alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
                self._slots = [each for each in self._slots if each.node in alive]
                cause = str(error).strip().rpartition("\n")[2][:300]
                failure = Outcome.failure(self._jobs[index], f"Its worker failed: {cause}")
                answer = self._needs[index] if slot and slot.node not in alive else failure
            if isinstance(answer, Outcome):
                return index, answer
            self._needs[index] = answer
            self._queued.append(index)

    def _start_queued_jobs(self) -> tuple[int, Outcome] | None:
        """Returns the failure of a job that no node could ever take, if there is one."""
        for index in sorted(self._queued):
            job = self._jobs[index]
            memory = self._needs[index].memory
            has_gpus = any(slot.offers(0, 1) for slot in self._slots)
            gpus = job.processes if job.device.startswith("cuda") or (job.device == "auto" and has_gpus) else 0
            fitting = [slot for slot in self._slots if slot.offers(memory, gpus)]
            if not fitting:
                self._queued.remove(index)
                wanted = f"{memory / 1e9:.1f} GB of memory" + (f" and {gpus} GPU{'s' * (gpus > 1)}" if gpus else "")
                return index, Outcome.failure(job, f"No node offers {wanted}. Add one, or lower the job's needs.")
            free = [slot for slot in fitting if not any(slot is taken for taken in self._running.values())]
            if free and len(self._running) < self._at_once:
                self._queued.remove(index)
                self._running[index] = free[0]
                self._awaited[self._submit(job, self._needs[index], gpus, free[0])] = index
        return None

    def _submit(self, job: Job, needs: JobNeeds, gpus: int, slot: Slot) -> Any:
        """Returns the job's last task. Its shards may be written on any node."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        job = job.model_copy(update={"device": "cuda" if gpus else "cpu" if job.device == "auto" else job.device})
        task = ray.remote(num_gpus=gpus, memory=needs.memory, max_calls=1, max_retries=_RETRIES)
        anywhere = task(_write_shard).options(num_cpus=self._slots[-1].cores)
        shards = [anywhere.remote(job, index) for index in range(needs.shards)]
        on_its_node = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        last = task(_finish).options(num_cpus=slot.cores, scheduling_strategy=on_its_node)
        return last.remote(job, slot.cores, *shards)


def _job_needs(job: Job) -> JobNeeds | Outcome:
    set_up_libraries()
    from qtool.jobs.quantize.destination import finished_result
    from qtool.planning.plan import plan_job

    try:
        plan = plan_job(job.source, job.model_copy(update={"device": "meta"}))
        if finished := finished_result(plan, job.device):  # it needs no node with room for it
            return Outcome.of(job, finished, reused=True)
    except QtoolError as error:
        return Outcome.failure(job, str(error))
    is_whole = plan.data.is_calibrated or job.has_budget or job.device == "meta" or len(plan.manifests) > 1
    splits = len(plan.manifest.shards) > 1 and not is_whole
    return JobNeeds(plan.execution.memory.peak_bytes, len(plan.manifest.shards) if splits else 0)


def _write_shard(job: Job, index: int) -> None:
    set_up_libraries()
    from qtool.jobs.quantize.write_shard import write_shard

    with suppress(QtoolError):  # the job itself writes what is missing, and so meets and reports the same fault
        write_shard(job.source, job, index)


def _finish(job: Job, cores: int, *shards: None) -> Outcome:
    """Runs a job to completion, as a Ray task that starts once the tasks behind `shards` have ended."""
    return work(job, cores, _LOCK_SECONDS)


def _with_absolute_paths(job: Job) -> Job:
    """Makes a job's local paths absolute, since workers have another working directory. Hub names are unchanged."""
    paths: dict[str, Any] = {"output": job.output.resolve()}
    for key in ("recipe", "calib", "eval", "prompts", "template"):
        if (path := getattr(job, key)) and path.exists():
            paths[key] = path.resolve()
    for key in ("source", "adapter"):
        if (name := getattr(job, key)) and (path := Path(name).expanduser()).exists():
            paths[key] = str(path.absolute())
    tasks = [str(file.resolve()) if (file := Path(task).expanduser()).is_file() else task for task in job.tasks]
    return job.model_copy(update=paths | {"tasks": tasks})
