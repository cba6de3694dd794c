"""Decides whether a run can reuse or replace what the output folder already holds."""

from pathlib import Path

import torch

from qtool.common.errors import InputError, MachineError, abridged
from qtool.jobs.integrity import damage, renamed_files, strays
from qtool.jobs.private_record import private_record, remove_private_record
from qtool.jobs.quantize.reports import kept_report
from qtool.jobs.quantize.settle import settled
from qtool.jobs.quantize.side_files import output_files
from qtool.jobs.quantize.users_files import added_files, check_names_are_free, edited_files
from qtool.pages.report_page import PAGE_FILE
from qtool.planning.destination import earlier_result
from qtool.planning.fingerprints import has_these_weights, is_finished_alike, weights_fingerprint
from qtool.planning.plan import Plan
from qtool.planning.shortages import shortage
from qtool.planning.summary import joined_report, usage_keys
from qtool.schema.recipe import Recipe
from qtool.schema.report import Report
from qtool.storage.workspace import Workspace


class Destination:
    """A job's output folder. It refuses a job that would lose files there, or that the machine has no room for."""

    def __init__(self, plan: Plan, expected: Plan, *, repairs: bool) -> None:
        self._plan = plan
        self._folder = plan.output
        earlier = earlier_result(plan.model.source.name, plan.options)
        self._earlier = earlier
        self.keeps_weights = earlier is not None and _keeps_its_weights(earlier, plan, repairs)
        self.is_finished = earlier is not None and self.keeps_weights and is_finished_alike(earlier, plan)
        self._added = users_own_files(earlier, expected) if earlier and not self.is_finished else []
        self._renamed: dict[str, str] = {}
        if not self.keeps_weights and (lack := shortage(expected)):
            raise MachineError(lack)

    def finished_report(self) -> Report:
        """Returns the finished result's report, with its private parts, and with paths for where the folder is now."""
        plan = self._plan
        whole = self._whole_report
        folder = str(plan.options.output)
        pairs = zip(whole.by_variant().values(), plan.manifests, strict=True)
        report = joined_report(plan, [each.model_copy(update=usage_keys(plan, own, folder)) for each, own in pairs])
        if whole.page == str(Path(whole.output, PAGE_FILE)):
            report.page = str(Path(folder, PAGE_FILE))
        self._note_strays(report)
        report.notes.append(f"{folder} already holds this result, intact, so nothing was done.")
        return report

    def carry_weights_over(self, workspace: Workspace) -> tuple[Plan, list[Report]]:
        """Reuses the folder's weights if only side files or the evaluation differ. Returns the plan and its reports."""
        assert self._earlier
        self._plan.model.source.fetch_weights()
        plan = settled(self._plan)
        recorded = self._earlier.recipe
        if plan.chooses_its_recipe:
            chosen = {key: recorded[key] for key in ("layers", "rules", "distillation_steps") if key in recorded}
            plan = plan.with_recipe(Recipe.model_validate(plan.recipe.model_dump() | chosen))
        pairs = zip(plan.manifests, self._whole_report.by_variant().values(), strict=True)
        fingerprint = weights_fingerprint(self._plan)
        reports = [kept_report(plan, *pair, fingerprint) for pair in pairs]
        self._renamed = renamed_files(self._folder, self._earlier)
        workspace.start_from({file: self._renamed.get(file, file) for file in plan.files})
        return plan, reports

    def publish(self, workspace: Workspace, report: Report) -> Report:
        links = [file for file in report.files if (workspace.folder / file).is_symlink() and file not in self._renamed]
        replaced = [file for file in self._added if file in report.files]
        for file in (*self._renamed, *links, *replaced):  # these are carried over as the user left them
            (workspace.folder / file).unlink()
        edited = edited_files(self._folder, self._earlier) if self._earlier and not self.keeps_weights else {}
        try:
            workspace.publish({file: file for file in (*self._added, *links)} | edited)
        except OSError:
            remove_private_record(report, self._folder)
            raise
        if self._earlier:
            remove_private_record(self._earlier, self._folder)
        for file, name in edited.items():
            report.notes.append(f"{file} had changed since qtool wrote it, so that version is kept as {name}.")
        if replaced:
            report.notes.append(f"Your own {abridged(replaced)} is kept, and not replaced. Check that it still fits.")
        self._note_strays(report)
        return report

    @property
    def _whole_report(self) -> Report:
        assert self._earlier
        return private_record(self._earlier) or self._earlier

    def _note_strays(self, report: Report) -> None:
        if found := strays(self._folder, report):
            report.notes.append(
                f"A loader may read {abridged(found)}, which qtool did not write or grade, so `qtool verify` fails "
                "while that is in the folder."
            )


def users_own_files(earlier: Report, plan: Plan) -> list[str]:
    """Returns the files that the user added to the output folder. Refuses a job that would overwrite one."""
    added = added_files(plan.output, earlier)
    check_names_are_free(plan.output, added, output_files(plan))
    return added


def finished_result(plan: Plan, device: str) -> Report | None:
    """Returns the report if the output holds this job's result for `device` intact. The plan may be on meta."""
    earlier = earlier_result(plan.model.source.name, plan.options)
    is_finished = earlier and has_intact_weights(earlier, plan, device) and is_finished_alike(earlier, plan)
    return earlier if is_finished else None


def has_intact_weights(earlier: Report, plan: Plan, device: str) -> bool:
    made_on = torch.device(earlier.run.device).type if earlier.run else None
    same_job = device.partition(":")[0] in ("auto", "meta", made_on) and has_these_weights(earlier, plan, made_on)
    return same_job and not damage(plan.output, earlier)


def _keeps_its_weights(earlier: Report, plan: Plan, repairs: bool) -> bool:
    """True if the earlier result has this job's weights intact. Otherwise it raises, unless they may be replaced."""
    options = plan.options
    if options.overwrite and not repairs:
        return False
    if not has_these_weights(earlier, plan):
        cause = "the result of another source, recipe or text"
    elif faults := damage(plan.output, earlier):
        cause = f"a damaged result ({next(iter(faults.values()))})"
        # A user may have edited a config or the card on purpose.
        suffix = plan.manifest.layout.weight_suffix
        if repairs and all(file.endswith(suffix) or not (plan.output / file).exists() for file in faults):
            return False
    else:
        return True
    if options.overwrite:
        return False
    raise InputError(f"{options.output} holds {cause}. Pass --overwrite to replace it, or choose another with -o.")
