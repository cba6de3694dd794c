"""Runs one batch job in its own process: reads the job from standard input and prints its outcome."""

import sys
from contextlib import redirect_stdout, suppress

from qtool.batch.jobs_file import Job
from qtool.batch.results import Outcome
from qtool.common.errors import QtoolError
from qtool.common.libraries import set_up_libraries
from qtool.common.lifeline import end_with_the_parent


def work(job: Job, threads: int, wait: float = 0) -> Outcome:
    set_up_libraries()
    from qtool.common.devices import using_threads
    from qtool.jobs.quantize.run import run_job

    try:
        with using_threads(threads):
            return Outcome.of(job, *run_job(job.source, job, repairs=True, wait=wait))
    except QtoolError as error:
        return Outcome.failure(job, str(error))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        job = Job.model_validate_json(sys.stdin.readline())
        end_with_the_parent()
        with redirect_stdout(sys.stderr):
            outcome = work(job, threads=int(sys.argv[1]))
        print(f"\n{outcome.model_dump_json()}")
