"""Verifies a quantized folder or GGUF file, and says which checks could not be made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qtool.common.devices import resolve_device
from qtool.common.errors import InputError, QtoolError, abridged, machine_faults, raise_if_out_of_memory
from qtool.common.validation import validated
from qtool.evaluation.checks.engine import agreement_in_words
from qtool.evaluation.suite import plan_suite
from qtool.jobs.engine_check import EngineCheck
from qtool.jobs.integrity import damage, strays
from qtool.jobs.private_record import located_report
from qtool.jobs.verify import checks
from qtool.jobs.verify.checks import CannotCheck, CheckFailed
from qtool.jobs.verify.reference import FloatName, Reference, is_gguf_file, report_of_file, was_calibrated
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed
from qtool.outputs.gguf.reading import GgufCheckpoint, GgufModel
from qtool.outputs.gguf.template.matching import check_nothing_is_left_out
from qtool.outputs.written import Written, has_model
from qtool.schema.options import VerifyOptions
from qtool.schema.report import Check, Evaluation, Report, Verdict, read_report
from qtool.storage.side_files import REPORT_FILE
from qtool.storage.source import Source

_LATER_CHECKS = ("structure", "finite", "loads", "evaluation", "quality")


@machine_faults()
def verify(folder: str | Path, **flags: Any) -> Verdict:
    """Verify a quantized folder or GGUF file. Flags are the command line's, with underscores.

    A damaged folder gives a verdict with `ok` false, not an error.
    """
    options = validated(VerifyOptions, flags, "Bad option")
    device = resolve_device(options.device)
    path = Path(folder).expanduser()
    if device.type == "meta":
        raise InputError("Nothing can be verified on --device meta. Use --quick to leave out the evaluation.")
    if is_gguf_file(path):
        inspections: list[_Inspection] = [_FileInspection(path, options, device)]
    elif path.is_dir():
        inspections = [_Inspection(path, options, device, variant) for variant in _variants(path)]
    else:
        raise InputError(f"There is no folder {folder}. Give the output of `qtool quantize`, or a .gguf file.")
    found: list[Check] = []
    for inspection in inspections:
        inspection.run(inspections[0])
        found += inspection.checks
    variants = {each.variant: each.evaluation for each in inspections if each.variant}
    ok = all(check.status != "failed" for check in found)
    return Verdict(ok=ok, folder=str(folder), checks=found, evaluation=inspections[0].evaluation, variants=variants)


def _variants(folder: Path) -> list[str | None]:
    with suppress(InputError):  # an inspection says what is wrong with the report
        return list(read_report(folder).by_variant())
    return [None]


@dataclass
class _Inspection:
    """Runs the checks of `verify` on one model of a folder."""

    folder: Path
    options: VerifyOptions
    device: torch.device
    variant: str | None = None
    is_intact: bool = False
    checks: list[Check] = field(default_factory=list)
    report: Report | None = None
    """qtool's report, or None for another tool's folder."""
    reference: Reference | None = None
    evaluation: Evaluation | None = None
    written: Written = field(init=False)

    def run(self, first: "_Inspection") -> None:
        """Runs every check. The `first` inspection of a set also checks the files that all its models share."""
        if self is not first:
            self.report = located_report(self.folder)
            self.is_intact = first.is_intact
        elif self._check("report", self._read_report):
            self.is_intact = self._check("checksums", self._compare_checksums)
        else:
            self._skip("checksums", *_LATER_CHECKS)
            return
        self.report = self.report and self.report.by_variant()[self.variant]
        shared = len(self.checks)
        self._run_until_a_failure()
        if hasattr(self, "written"):
            self._check("engine", self._run_in_the_engine)
        self._skip(*_LATER_CHECKS)
        if self.variant:
            for check in self.checks[shared:]:
                check.detail = f"{self.variant}: {check.detail}"

    def _skip(self, *names: str) -> None:
        made = {check.name for check in self.checks}
        missing = (name for name in names if name not in made)
        self.checks += [Check(name=name, status="skipped", detail="An earlier check failed.") for name in missing]

    def _run_until_a_failure(self) -> None:
        """Runs the checks in order, and stops at a failure that leaves the later ones nothing sound to work on."""
        if not self._check("structure", self._open):
            return
        finite = self._check("finite", lambda: checks.finite_values(self.written))
        loads = self._check("loads", lambda: checks.loads(self.written))
        if isinstance(checkpoint := self.written.checkpoint, GgufCheckpoint):
            self._check("settings", lambda: checks.same_settings(checkpoint.model, *self._described_model()))
        if has_model(self.written):
            self._check("tokenizer", self._compare_text_handling)
        if not (finite and loads and (self.is_intact or self.options.against)):
            return
        self._check("evaluation", self._evaluate)
        if (reference := self.reference) and not (self.report and self.is_intact):
            self._check("layers", lambda: checks.sound_layers(reference, self.written))
        self._check("quality", lambda: checks.quality(self.evaluation, self.report, self.options.max_kl))

    def _check(self, name: str, make: Callable[[], str | None]) -> bool:
        """Runs one check, and returns False if it failed. A check that does not apply gives None, and is not listed."""
        try:
            if (detail := make()) is None:
                return True
            self.checks.append(Check(name=name, status="passed", detail=detail))
        except (CannotCheck, CheckFailed) as fault:
            raise_if_out_of_memory(fault)
            # With no checksums, the evaluation is all that can vouch for a folder.
            fails = isinstance(fault, CheckFailed) or (name == "evaluation" and self.report is None)
            self.checks.append(Check(name=name, status="failed" if fails else "skipped", detail=str(fault)))
        return self.checks[-1].status != "failed"

    def _read_report(self) -> str:
        if not (self.folder / REPORT_FILE).exists():
            if self.options.against:
                raise CannotCheck("There is none, so the folder is taken for another tool's.")
            raise CheckFailed(
                f"There is no {REPORT_FILE}, so this is not a finished output of qtool. "
                "For another tool's folder, give the float model with --against."
            )
        with checks.as_failure():
            self.report = located_report(self.folder)
        return f"{self.report.method} from {self.report.source}."

    def _compare_checksums(self) -> str:
        if self.report is None:
            raise CannotCheck("None were recorded.")
        with checks.as_failure():
            faults = damage(self.folder, self.report) | strays(self.folder, self.report)
        if faults:
            raise CheckFailed(f"{abridged(faults.values(), 6)}.")
        return f"{len(self.report.files)} files match the report."

    def _open(self) -> str:
        with checks.as_failure():
            self.written = Written.open(self.folder, trusted=self.options.trust_remote_code, variant=self.variant)
            if self.report:
                checks.matches_report(self.written, self.report)
            if isinstance(self.written.checkpoint, GgufCheckpoint):
                check_nothing_is_left_out(self.written.checkpoint, self.written.outline)
        return f"Index, config and {len(self.written.checkpoint.specs)} tensors agree."

    def _compare_text_handling(self) -> str | None:
        """Checks the tokenizer. Without --against, the checksums vouch that its files are the source's."""
        trusted = self.options.trust_remote_code
        source = self._float_name().open(trusted=trusted) if self.options.against else None
        found = checks.text_handling(self.written, source.folder if source else None, trusted=trusted)
        if isinstance(self.written.checkpoint, GgufCheckpoint):
            return checks.same_tokens(self.written.checkpoint.model, *self._described_model(), self.report)
        return found

    def _described_model(self) -> tuple[Skeleton, Path]:
        """Returns the model that a GGUF's metadata must describe, and the folder that has its config and tokenizer."""
        if not self.options.against:
            return self.written.outline, self.folder
        return self._float_model.skeleton, self._float_model.checkpoint.folder

    @cached_property
    def _float_model(self) -> Reference:
        trusted = self.options.trust_remote_code
        return Reference.alone(self._float_name().fetched(trusted=trusted), trusted=trusted)

    def _float_name(self) -> FloatName:
        if self.options.against:
            return FloatName.given(self.options.against, self.options.adapter, filter(None, [self.report]))
        assert self.report
        return FloatName.of(self.report)

    def _evaluate(self) -> str:
        written = self.written
        report = self.report
        options = self.options
        if options.quick:
            raise CannotCheck("--quick leaves it out." if report else "Another tool's folder needs it. Drop --quick.")
        if not has_model(written):
            if options.eval:
                raise InputError("The folder holds bare weights, with no model to run on text. Drop --eval.")
            if report is None:
                raise CannotCheck("The folder holds bare weights, with no model to run and no report to compare with.")
            with self._float_source() as source:
                checks.same_matrices(source.checkpoint, written)
            return checks.compare_weights_again(source.checkpoint, written, report)
        with self._float_source() as source:
            reference = Reference.of(source, written, trusted=options.trust_remote_code)
        if added := abridged(reference.unexplained(written)):
            raise CheckFailed(f"qtool cannot tell what {added} would do to the model, so it cannot score it.")
        earlier = report.evaluation_text if report else None
        with_tokenizer = self.folder if report else source.folder
        try:
            inputs = checks.evaluation_inputs(with_tokenizer, reference, earlier, options)
        except CannotFeed as error:
            if options.eval:
                raise
            raise CannotCheck(f"The model was not evaluated. {error}") from error
        long_context = report.evaluation.long_context if report and report.evaluation else None
        tokens = long_context.tokens if long_context else None
        facts = with_tokenizer, reference.skeleton, inputs, options, self.device, written.weight_bytes
        suite = plan_suite(*facts, long_context=tokens)
        self.reference = reference
        (self.evaluation,) = reference.evaluator(suite, self.device).judge([written], calibrated=was_calibrated(report))
        reported = report.evaluation if report and earlier and earlier.sha256 == inputs.digest else None
        # 0.2 had a decoder read unrelated text, not the float model's transcript, and pooled embeddings differently.
        if reported and suite.context.answers_inputs and not reported.replies:
            reported = None
        if reported and reported.grade is None and self.evaluation.measure == "embeddings":
            reported = None
        return checks.agreement(self.evaluation, reported)

    def _run_in_the_engine(self) -> str | None:
        written = self.written
        if not has_model(written):
            return None
        report = self.report
        recorded = report.evaluation.graded_predictions if report and report.evaluation else None
        fit = report.fit if report else None
        found = EngineCheck(written, self.device, fit, recorded).run(self._why_no_engine())
        if found is None:
            return None
        if self.evaluation:
            self.evaluation = self.evaluation.model_copy(update=found)
        if failure := found.get("engine_failure"):
            raise CheckFailed(failure)
        if left_out := found.get("engine_left_out"):
            raise CannotCheck(f"It is {left_out}.")
        return f"{agreement_in_words(found['engine'])}."

    def _why_no_engine(self) -> str | None:
        if self.options.engine:
            return "--engine none was given" if self.options.engine == "none" else None
        if self.options.quick:
            return "--quick leaves it out, unless --engine auto is given"
        return None if self._is_qtools_own() else "only an intact result of qtool is run without --engine auto"

    def _is_qtools_own(self) -> bool:
        return self.report is not None and self.is_intact

    @contextmanager
    def _float_source(self) -> Iterator[Source]:
        """Opens the float checkpoint. If that fails, it is an error with --against, and otherwise a skipped check."""
        try:
            yield self._float_name().fetched(trusted=self.options.trust_remote_code)
        except QtoolError as error:
            if self.options.against:
                raise
            raise CannotCheck(f"The float model cannot be opened; give it with --against. {error}") from error


class _FileInspection(_Inspection):
    """Runs the checks of `verify` on one GGUF file from any tool, against the float model alone."""

    def run(self, first: _Inspection) -> None:
        if self.options.quick:
            raise InputError("A GGUF file has no checksums, so only the evaluation can vouch for it. Drop --quick.")
        reference = self._float_model
        if self._check("structure", self._open):
            file = GgufModel.open(self.folder)
            described = reference.skeleton, reference.checkpoint.folder
            if isinstance(self.written.checkpoint, GgufCheckpoint):
                self._check("finite", lambda: checks.finite_values(self.written))
            self._check("settings", lambda: checks.same_settings(file, *described))
            self._check("tokenizer", lambda: checks.same_tokens(file, *described))
            if self._check("evaluation", self._evaluate):
                self._check("quality", lambda: checks.quality(self.evaluation, None, self.options.max_kl))
            self._check("engine", self._run_in_the_engine)
        self._skip("settings", "tokenizer", "evaluation", "quality")

    def _is_qtools_own(self) -> bool:
        return report_of_file(self.folder) is not None

    def _float_name(self) -> FloatName:
        if self.options.against:
            return FloatName(self.options.against, adapter=self.options.adapter)
        if report := report_of_file(self.folder):
            return FloatName.of(report)
        raise InputError(f"Nothing says which float model {self.folder} was made from. Give it with --against.")

    def _open(self) -> str:
        with checks.as_failure():
            self.written = self._float_model.gguf_file(self.folder)
        return f"Its type is {self.written.scheme}, and its tensors fit the float model."

    def _evaluate(self) -> str:
        reference = self._float_model
        folder = reference.checkpoint.folder
        inputs = checks.evaluation_inputs(folder, reference, None, self.options)
        suite = plan_suite(folder, reference.skeleton, inputs, self.options, self.device, self.folder.stat().st_size)
        (self.evaluation,) = reference.evaluator(suite, self.device).judge([self.written], calibrated=None)
        return checks.agreement(self.evaluation, None)
