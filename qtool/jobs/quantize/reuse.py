"""Takes over the models of an earlier result that a job would make again, with their reports and evaluations."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qtool.common.errors import InputError
from qtool.jobs.integrity import renamed_files
from qtool.jobs.private_record import private_record
from qtool.jobs.quantize.evaluate import evaluate
from qtool.jobs.quantize.job import QuantizeRun
from qtool.jobs.quantize.reports import kept_report
from qtool.jobs.quantize.settle import settled
from qtool.planning.budget import Budget
from qtool.planning.fingerprints import evaluation_fingerprint, model_fingerprints, places_in_plan, weights_fingerprint
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.planning.summary import text_entry
from qtool.schema.recipe import Recipe
from qtool.schema.report import Report
from qtool.storage.shards import Shard
from qtool.storage.workspace import Workspace

_VERDICT_OF_A_SET = ("max_kl", "gate", "evaluation_text")
_VERDICT = ("ok", "failure", "evaluation", *_VERDICT_OF_A_SET)


class Reuse:
    """The models that a job keeps from its output folder. `earlier` is an intact result to keep, or None."""

    def __init__(self, plan: Plan, earlier: Report | None, device_type: str | None = None) -> None:
        self._planned = plan
        # Taken before the run, which may change the recipe and the data.
        self._fingerprint = weights_fingerprint(plan, device_type)
        self._model_fingerprints = model_fingerprints(plan, device_type)
        self._kept: dict[int, Report] = {}
        self._has_private_parts = False
        self.renamed: dict[str, str] = {}
        """The user's name for each weight file that they have renamed, by the name that qtool gave it."""
        self.linked: dict[str, str] = {}
        """The present name of each weight file that is carried over unchanged, by its new name."""
        if earlier:
            whole = private_record(earlier)
            pairs = zip(
                places_in_plan(earlier, plan, device_type), (whole or earlier).by_variant().values(), strict=True
            )
            self._kept = {place: report for place, report in pairs if place is not None}
            self._has_private_parts = whole is not None
            self.renamed = renamed_files(plan.output, earlier)

    @property
    def variants(self) -> list[str | None]:
        return [self._planned.manifests[place].layout.variant for place in sorted(self._kept)]

    @property
    def is_complete(self) -> bool:
        """True if nothing is left to round."""
        return len(self._kept) == len(self._planned.manifests)

    def present_names(self, plan: Plan) -> dict[str, str]:
        """Returns the file of the output folder that has the tensors of each kept weight file, by the new name."""
        names: dict[str, str] = {}
        for place, report in self._kept.items():
            assert report.run
            manifest = plan.manifests[place]
            own = _own_files(manifest)
            names |= dict(zip(manifest.files, manifest.files, strict=True))
            names |= dict(zip(own, report.run.weight_files or own, strict=False))  # a budget's splits may be a guess
        return {file: self.renamed.get(name, name) for file, name in names.items()}

    def carry_over(self, workspace: Workspace, run: QuantizeRun | None = None) -> tuple[Plan, list[Report]]:
        """Adds the kept models' files to those that `run` has written. Returns the whole plan, and its reports."""
        if run is None:
            workspace.start_afresh()
        plan = self._whole_plan(run)
        made = []
        if run:
            run.plan = plan
            made = run.outcome()[1]
        present = self.present_names(plan)
        for shard in (shard for manifest in plan.manifests for shard in manifest.shards if shard.file in present):
            self._take_file(shard, present[shard.file], workspace)
        reports = [
            kept_report(plan, manifest, self._kept[place], is_joined=run is not None)
            if place in self._kept
            else made.pop(0)
            for place, manifest in enumerate(plan.manifests)
        ]
        # A model of plain floats has seen no text, and the report of a set is that of its first model.
        rounded = (
            report for report, manifest in zip(reports, plan.manifests, strict=True) if not manifest.is_plain_floats
        )
        calibration_text = next(rounded, reports[0]).calibration_text
        for report, manifest, fingerprint in zip(reports, plan.manifests, self._model_fingerprints, strict=True):
            assert report.run
            report.calibration_text = calibration_text
            report.run.fingerprint = self._fingerprint
            report.run.model_fingerprint = fingerprint
            report.run.weight_files = _own_files(manifest)
        return plan, reports

    def evaluate(self, plan: Plan, reports: list[Report], workspace: Workspace) -> None:
        """Gives each report a verdict: its earlier one if that stands, or else a new one on the same text."""
        judged = [place for place, earlier in self._kept.items() if self._verdict_stands(plan, earlier)]
        others = [place for place in range(len(reports)) if place not in judged]
        if not judged:
            return _evaluate_some(plan, others, reports, workspace)
        for place, report in enumerate(reports):
            earlier = self._kept[place if place in judged else judged[0]]
            for key in _VERDICT if place in judged else _VERDICT_OF_A_SET:
                setattr(report, key, getattr(earlier, key))
        text = reports[0].evaluation_text
        in_full = replace(plan, data=replace(plan.data, first_look=None))
        if others and text and plan.data.evaluation:
            _evaluate_some(in_full if text.sha256 == plan.data.evaluation.digest else plan, others, reports, workspace)
            # The first look settled the kept models' grades and not a new one's, and a set is graded on one text.
            if (used := reports[others[0]].evaluation_text) and used.sha256 != text.sha256:
                return _evaluate_some(in_full, judged, reports, workspace)
        for place in judged:
            run = reports[place].run
            assert run
            reports[place].notes[:0] = run.evaluation_notes
        return None

    def _verdict_stands(self, plan: Plan, earlier: Report) -> bool:
        assert earlier.run
        if plan.options.no_eval:
            return True
        # Without the private record, the evaluation lacks its passages and replies.
        is_whole = self._has_private_parts and earlier.evaluation is not None
        return is_whole and earlier.run.evaluation_fingerprint == evaluation_fingerprint(plan)

    def _whole_plan(self, run: QuantizeRun | None) -> Plan:
        """Returns the plan of all the models, with what the run or the earlier one chose and found in the weights."""
        if run and not self._kept:
            return run.plan
        if run and not all(manifest.is_plain_floats for manifest in run.plan.manifests):
            return run.plan.with_recipe(run.plan.recipe)
        planned = self._planned
        planned.model.source.fetch_weights()
        plan = settled(planned)
        earlier = next(iter(self._kept.values()))
        if plan.chooses_its_recipe:
            recorded = earlier.recipe
            keys = ["layers", "rules", "distillation_steps", *["kv_cache"] * bool(plan.options.fit)]
            chosen = {key: recorded[key] for key in keys if key in recorded}
            plan = plan.with_recipe(Recipe.model_validate(plan.recipe.model_dump() | chosen))
        has_grown = plan.manifest.output_bytes > earlier.output_bytes
        if plan.options.has_budget and has_grown and not Budget(planned).is_met_by(plan):
            raise InputError(
                f"With this --name, the model in {plan.options.output} would exceed its size budget. "
                "Use a shorter name, or pass --overwrite to round it again."
            )
        return plan

    def _take_file(self, shard: Shard, present: str, workspace: Workspace) -> None:
        old = workspace.output / present
        with old.open("rb") as file:
            is_unchanged = file.read(len(shard.head)) == shard.head
        if is_unchanged:
            workspace.link(present, shard.file)
            self.linked[shard.file] = present
        else:
            _copy_under_a_new_header(old, shard, workspace.folder / shard.file)


def _own_files(manifest: Manifest) -> list[str]:
    return [file for file in manifest.files if file not in manifest.layout.shared_files]


def _copy_under_a_new_header(old: Path, shard: Shard, new: Path) -> None:
    with old.open("rb") as source, new.open("xb") as target:
        source.seek(old.stat().st_size - (shard.nbytes - len(shard.head)))
        target.write(shard.head)
        shutil.copyfileobj(source, target)
    with suppress(PermissionError):  # a file system with no modes
        shutil.copymode(old, new)


def _evaluate_some(plan: Plan, places: list[int], reports: list[Report], workspace: Workspace) -> None:
    """Evaluates some of a plan's models, and records the notes that this adds, for a run that keeps the verdict."""
    chosen = [reports[place] for place in places]
    before = [set(report.notes) for report in chosen]
    for report in chosen:
        report.evaluation_text = text_entry(plan.data.evaluation, plan.options.text_column)
    evaluate(replace(plan, manifests=[plan.manifests[place] for place in places]), chosen, workspace)
    for report, notes in zip(chosen, before, strict=True):
        assert report.run
        report.run.evaluation_notes = [note for note in report.notes if note not in notes]
