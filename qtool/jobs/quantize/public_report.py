"""The report as the output folder has it. People upload that folder, so it has no local path and no user's text."""

from qtool.evaluation.tasks import is_task_file
from qtool.inputs.prompts import BUILTIN_PROMPTS
from qtool.inputs.rows import DATA_SET
from qtool.planning.command_line import command_line
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.planning.summary import usage_keys
from qtool.schema.options import OWN_TEXT
from qtool.schema.report import PRIVATE, Evaluation, Report, TextEntry
from qtool.storage.local_paths import mentions_a_local_path


def public_report(report: Report, plan: Plan, manifest: Manifest) -> Report:
    """Of one model. It goes by what the report holds, since a verdict may have been kept from an earlier run."""
    source = plan.model.source
    own_recipe = plan.options.recipe is not None
    private_notes = plan.private_notes
    public = report.model_copy(update=usage_keys(plan, manifest, "."))
    public.source = source.name if source.revision else PRIVATE
    public.adapter = source.adapter if source.adapter_revision or not source.adapter else PRIVATE
    public.method = "custom" if own_recipe else report.method
    public.recipe = report.recipe | {"description": ""} if own_recipe else report.recipe
    public.command = command_line(source, plan.options, is_public=True)
    public.notes = [note for note in report.notes if note not in private_notes and not mentions_a_local_path(note)]
    public.left_out = report.left_out if PRIVATE not in (public.source, public.adapter) else {}
    public.calibration_text = _text(report.calibration_text)
    public.evaluation_text = _text(report.evaluation_text)
    if report.evaluation:
        public.evaluation = _evaluation(report.evaluation, report.evaluation_text)
        _rename_own_tasks(public, [task.lower() for task in plan.options.tasks if not is_task_file(task)])
    return public


def _text(entry: TextEntry | None) -> TextEntry | None:
    if entry is None:
        return None
    if entry.file is None or entry.file == OWN_TEXT or entry.file.startswith(DATA_SET):
        return entry.model_copy(update={"column": None})
    description = f"{entry.windows} samples of private data"
    if entry.general_windows:
        description += f", and {entry.general_windows} from the built-in text"
    return entry.model_copy(update={"file": PRIVATE, "column": None, "description": description})


def _evaluation(found: Evaluation, text: TextEntry | None) -> Evaluation:
    public = found.model_copy(deep=True)
    if text is None or text.file is not None:
        public.passages = []
    if any(reply.prompt not in BUILTIN_PROMPTS for reply in found.replies):
        public.replies = []
        public.replies_left_out = f"The {len(found.replies)} prompts are private."
    elif found.replies_left_out and mentions_a_local_path(found.replies_left_out):
        public.replies_left_out = "The cause names a local path."
    return public


def _rename_own_tasks(public: Report, known: list[str]) -> None:
    """A task file names its task as its author likes. The tasks of a group begin with the group's name."""
    found = public.evaluation
    assert found
    own = dict.fromkeys(score.task for score in found.tasks if not score.task.lower().startswith(tuple(known)))
    names = {task: f"private task {number}" for number, task in enumerate(own, 1)}
    for score in found.tasks:
        score.task = names.get(score.task, score.task)
    for task, name in names.items():
        found.meaning = found.meaning and found.meaning.replace(f": {task} ", f": {name} ")
