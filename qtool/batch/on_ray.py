"""A batch as Ray tasks. Ray places them, and runs a task again elsewhere when its worker is lost."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qtool.batch.cluster import check_nodes, connected
from qtool.batch.jobs_file import Job
from qtool.batch.results import Outcome
from qtool.batch.worker import work
from qtool.common.errors import QtoolError
from qtool.common.libraries import set_up_libraries
from qtool.common.progress import tracked

_RETRIES = 3
_LOCK_SECONDS = 120
"""A network file system may take this long to free a lost node's lock."""


class Needs(NamedTuple):
    memory: int
    shards: int
    """That can be written apart."""


def run_on_ray(jobs: Sequence[Job], address: str, at_once: int | None) -> list[Outcome]:
    with connected(address) as nodes:
        import ray

        placed = [_with_whole_paths(job) for job in jobs]
        check_nodes(nodes, (job.output for job in placed))
        cores = [int(node["Resources"]["CPU"]) for node in nodes]
        share = max(1, min(*cores, sum(cores) // (at_once or len(nodes))))
        survey = ray.remote(num_cpus=1, max_retries=_RETRIES)(_survey)
        waiting = {survey.remote(job): index for index, job in enumerate(placed)}
        outcomes: dict[int, Outcome] = {}
        for _ in tracked("Jobs", jobs):
            while True:
                (ready,), _later = ray.wait(list(waiting))
                index = waiting.pop(ready)
                try:
                    answer = ray.get(ready)
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().rpartition("\n")[2][:300]
                    answer = Outcome.failure(jobs[index], f"Its worker failed: {cause}")
                if isinstance(answer, Needs):
                    answer = _submit(placed[index], answer, share, [node["Resources"] for node in nodes])
                if isinstance(answer, Outcome):
                    as_given = {"source": jobs[index].source, "output": str(jobs[index].output)}
                    outcomes[index] = answer.model_copy(update=as_given).announced()
                    break
                waiting[answer] = index
    return [outcomes[index] for index in range(len(jobs))]


def _submit(job: Job, needs: Needs, cores: int, offers: list[dict[str, float]]) -> Any:
    """The job's last task, or its failure where no node could ever take it."""
    import ray

    is_for_gpus = job.device.startswith("cuda") or (job.device == "auto" and any(o.get("GPU") for o in offers))
    gpus = job.processes if is_for_gpus else 0
    if not any(offer.get("memory", 0) >= needs.memory and offer.get("GPU", 0) >= gpus for offer in offers):
        wanted = f"{needs.memory / 1e9:.1f} GB of memory" + (f" and {gpus} GPU{'s' * (gpus > 1)}" if gpus else "")
        return Outcome.failure(job, f"No node offers {wanted}. Add one, or lower the job's needs.")
    job = job.model_copy(update={"device": "cuda" if gpus else "cpu" if job.device == "auto" else job.device})
    task = ray.remote(num_cpus=cores, num_gpus=gpus, memory=needs.memory, max_calls=1, max_retries=_RETRIES)
    shards = [task(_write_shard).remote(job, index) for index in range(needs.shards)]
    return task(_finish).remote(job, cores, *shards)


def _survey(job: Job) -> Needs | Outcome:
    set_up_libraries()
    from qtool.jobs.quantize.destination import finished_result
    from qtool.planning.plan import plan_job

    try:
        plan = plan_job(job.source, job.model_copy(update={"device": "meta"}))
        if finished := finished_result(plan, job.device):  # it needs no node with room for it
            return Outcome.of(job, finished, reused=True)
    except QtoolError as error:
        return Outcome.failure(job, str(error))
    is_whole = plan.data.calibration or job.has_budget or job.device == "meta" or len(plan.manifests) > 1
    splits = len(plan.manifest.shards) > 1 and not is_whole
    return Needs(plan.execution.memory.peak_bytes, len(plan.manifest.shards) if splits else 0)


def _write_shard(job: Job, index: int) -> None:
    set_up_libraries()
    from qtool.jobs.quantize.write_shard import write_shard

    with suppress(QtoolError):  # the job itself writes what is missing, and so meets and reports the same fault
        write_shard(job.source, job, index)


def _finish(job: Job, cores: int, *shards: None) -> Outcome:
    """Ray starts it once the tasks behind `shards` have ended."""
    return work(job, cores, _LOCK_SECONDS)


def _with_whole_paths(job: Job) -> Job:
    """Workers have another working directory. Hub ids and data sets stay as they are."""
    paths = {
        key: path.resolve()
        for key in ("recipe", "calib", "eval", "prompts")
        if (path := getattr(job, key)) and path.exists()
    }
    tasks = [
        str(Path(task).expanduser().resolve()) if Path(task).expanduser().is_file() else task for task in job.tasks
    ]
    source = Path(job.source).expanduser()
    named = {"output": job.output.resolve(), "source": str(source.absolute()) if source.exists() else job.source}
    if job.adapter and Path(job.adapter).expanduser().exists():
        named["adapter"] = str(Path(job.adapter).expanduser().absolute())
    return job.model_copy(update=paths | named | {"tasks": tasks})
