"""Records how each job of a batch ended. The field names are the JSON keys."""

from typing import Literal

from qtool.batch.jobs_file import Job
from qtool.common.progress import announce
from qtool.schema.report import Grade, Record, Report, Versioned


class Outcome(Record):
    ok: bool
    status: Literal["done", "skipped", "planned", "failed"]
    source: str
    method: str
    output: str
    error: str | None = None
    output_bytes: int | None = None
    kl: float | None = None
    grade: Grade | None = None
    seconds: float | None = None

    @classmethod
    def failure(cls, job: Job, error: str) -> "Outcome":
        return cls(
            ok=False, status="failed", source=job.source, method=job.method_name, output=str(job.output), error=error
        )

    @classmethod
    def of(cls, job: Job, report: Report, reused: bool) -> "Outcome":
        return cls(
            ok=report.ok,
            status="failed" if not report.ok else "skipped" if reused else "done" if report.run else "planned",
            source=job.source,
            method=job.method_name,
            output=str(job.output),
            error=report.failure,
            output_bytes=report.output_bytes,
            kl=report.evaluation.kl if report.evaluation else None,
            grade=report.evaluation.grade if report.evaluation else None,
            seconds=report.run.seconds if report.run else None,
        )

    def announced(self) -> "Outcome":
        announce(f"{self.output}: {self.status}" + (f". {self.error}" if self.error else ""))
        return self


class BatchResult(Versioned):
    jobs: list[Outcome]
