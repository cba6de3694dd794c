"""Check a folder that qtool wrote, and say which checks could not be made."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from qtool.devices import resolve_device
from qtool.errors import InputError, abridged, machine_faults
from qtool.jobs import checks
from qtool.jobs.checks import CannotCheck, CheckFailed
from qtool.jobs.integrity import damage
from qtool.model.skeleton import Skeleton
from qtool.options import VerifyOptions
from qtool.outputs.written import Written
from qtool.report import Check, Evaluation, Report, Verdict, read_report
from qtool.storage.side_files import REPORT_FILE
from qtool.validation import validated


@machine_faults()
def verify(folder: str | Path, **flags: Any) -> Verdict:
    """Flags are the command line's, with underscores. A damaged folder is a verdict with `ok` false, not an error."""
    options = validated(VerifyOptions, flags, "Bad option")
    device, path = resolve_device(options.device), Path(folder).expanduser()
    if device.type == "meta":
        raise InputError("Nothing can be verified on meta. Use --quick to leave out the evaluation.")
    if not path.is_dir():
        raise InputError(f"There is no folder {folder}. Give the output of `qtool quantize`.")
    inspection = _Inspection(path, options, device)
    inspection.run()
    ok = all(check.status != "failed" for check in inspection.checks)
    return Verdict(ok=ok, folder=str(folder), checks=inspection.checks, evaluation=inspection.evaluation)


class _Inspection:
    report: Report
    written: Written

    def __init__(self, folder: Path, options: VerifyOptions, device: torch.device) -> None:
        self.folder, self.options, self.device = folder, options, device
        self.checks: list[Check] = []
        self.evaluation: Evaluation | None = None

    def run(self) -> None:
        if self._check("report", self._read_report):
            intact = self._check("checksums", self._compare_checksums)
            if self._check("structure", self._open):
                finite = self._check("finite", lambda: checks.finite_values(self.written))
                if self._check("loads", lambda: checks.loads(self.written)) and intact and finite:
                    self._check("evaluation", self._evaluate)
                    self._check("quality", self._gate)
        made = {check.name for check in self.checks}
        for name in ("checksums", "structure", "finite", "loads", "evaluation", "quality"):
            if name not in made:
                self.checks.append(Check(name=name, status="skipped", detail="An earlier check failed."))

    def _check(self, name: str, make: Callable[[], str]) -> bool:
        try:
            self.checks.append(Check(name=name, status="passed", detail=make()))
        except CannotCheck as reason:
            self.checks.append(Check(name=name, status="skipped", detail=str(reason)))
        except CheckFailed as fault:
            self.checks.append(Check(name=name, status="failed", detail=str(fault)))
        return self.checks[-1].status != "failed"

    def _read_report(self) -> str:
        if not (self.folder / REPORT_FILE).exists():
            raise CheckFailed(f"There is no {REPORT_FILE}, so this is not a finished output of qtool.")
        with checks.as_failure():
            self.report = read_report(self.folder)
        return f"{self.report.method} from {self.report.source}."

    def _compare_checksums(self) -> str:
        with checks.as_failure():
            faults = damage(self.folder, self.report)
        if faults:
            raise CheckFailed(f"{abridged(faults, 6)}.")
        return f"{len(self.report.files)} files match the report."

    def _open(self) -> str:
        with checks.as_failure():
            self.written = Written.open(self.folder, trusted=self.options.trust_remote_code)
        return checks.matches_report(self.written, self.report)

    def _evaluate(self) -> str:
        if self.options.quick:
            raise CannotCheck("--quick leaves it out.")
        if not isinstance(self.written.outline, Skeleton):
            return checks.compare_weights_again(self.written, self.report, self.options)
        self.evaluation, comparable = checks.evaluate_again(self.written, self.report, self.options, self.device)
        return checks.agreement(self.evaluation, self.report.evaluation if comparable else None)

    def _gate(self) -> str:
        return checks.quality(self.evaluation, self.report, self.options.max_kl)
