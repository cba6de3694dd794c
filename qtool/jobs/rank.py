"""Several quantized folders of one model, scored on the same inputs."""

import os
from collections.abc import Sequence
from pathlib import Path

from qtool.common.devices import resolve_device
from qtool.common.errors import InputError, abridged, machine_faults, raise_if_out_of_memory
from qtool.common.progress import announce
from qtool.evaluation.exam import plan_exam
from qtool.evaluation.examiner import Examiner
from qtool.inputs.feeder import Feeder
from qtool.jobs.integrity import damage
from qtool.jobs.reference import FloatName, Reference, was_calibrated
from qtool.outputs.written import Written
from qtool.pages.report_page import is_ranking_page, ranking_page
from qtool.schema.options import CompareOptions
from qtool.schema.report import Ranking, Report, Standing, read_report
from qtool.storage.side_files import REPORT_FILE


@machine_faults()
def rank(folders: Sequence[Path], options: CompareOptions, page: Path) -> Ranking:
    """Least KL first. A folder that cannot be scored comes last, with the reason."""
    device, trusted = resolve_device(options.device), options.trust_remote_code
    if device.type == "meta":
        raise InputError("Nothing can be compared on meta. Use another --device.")
    if absent := [str(folder) for folder in folders if not folder.is_dir()]:
        raise InputError(f"There is no folder {abridged(absent)}. Give quantized models' folders.")
    _check_page(page)
    opened: dict[Path, tuple[Written, Report | None]] = {}
    scored: list[Standing] = []
    failed: list[Standing] = []
    for folder in dict.fromkeys(folders):
        try:
            opened[folder] = _open(folder, trusted)
        except InputError as error:
            raise_if_out_of_memory(error)
            failed.append(Standing(folder=str(folder), error=str(error)))
    name = _float_name([report for _, report in opened.values() if report], options)
    checkpoint = name.checkpoint(trusted=trusted)
    examiner: Examiner | None = None
    for folder, (written, report) in opened.items():
        try:
            reference = Reference.of(checkpoint, written, trusted=trusted)
            if added := abridged(reference.unexplained(written)):
                raise InputError(f"qtool cannot tell what {added} would do to the model.")
        except InputError as error:
            raise_if_out_of_memory(error)
            failed.append(Standing(folder=str(folder), error=str(error)))
            continue
        if examiner is None:
            feeder = Feeder(checkpoint.folder, reference.skeleton, options.text_column)
            inputs = feeder.inputs("evaluation", options.eval, options.eval_samples, options.seq_len)
            exam = plan_exam(checkpoint.folder, reference.skeleton, inputs, options, device, unasked=False)
            examiner = reference.examiner(exam, device)
        found = examiner.judge(written, calibrated=was_calibrated(report))
        standing = Standing(
            folder=str(folder),
            format=written.layout.name,
            method=report.method if report else None,
            output_bytes=written.weight_bytes,
            error="Its outputs hold NaN or infinity." if found.kl is None else None,
            **found.model_dump(include={"kl", "kl_stderr", "kl_p99", "top1", "ppl", "grade", "replies", "tasks"}),
        )
        (failed if standing.error else scored).append(standing)
    scored.sort(key=lambda each: (each.kl, each.output_bytes))
    for place, standing in enumerate(scored):
        standing.best_for_size = all(better.output_bytes > standing.output_bytes for better in scored[:place])
    description = examiner.exam.inputs.description if examiner else None
    ranking = Ranking(
        ok=not failed, against=name.adapter or name.source, measured_on=description, folders=[*scored, *failed]
    )
    if os.access(page.parent, os.W_OK):
        page.write_text(ranking_page(ranking), encoding="utf-8")
        ranking.page = str(page)
    else:
        announce(f"There is no permission to write {page}. Give another place with --html.")
    return ranking


def _check_page(page: Path) -> None:
    if not page.parent.is_dir() or page.is_dir():
        raise InputError(f"{page} cannot be a file. Give --html a file's name, in a folder that exists.")
    if page.exists() and not is_ranking_page(page):
        raise InputError(f"{page} is not an earlier chart of qtool's, so it stays. Give another name with --html.")


def _open(folder: Path, trusted: bool) -> tuple[Written, Report | None]:
    report = read_report(folder) if (folder / REPORT_FILE).exists() else None
    if report and (faults := damage(folder, report)):
        raise InputError(f"It is damaged: {abridged(faults.values())}.")
    written = Written.open(folder, trusted=trusted)
    if not written.outline.has_code:
        raise InputError("It holds bare weights, with no model to run.")
    return written, report


def _float_name(reports: list[Report], options: CompareOptions) -> FloatName:
    if options.against:
        return FloatName.given(options.against, options.adapter, reports)
    sources = list(dict.fromkeys(map(FloatName.of, reports)))
    if len(sources) != 1:
        cause = "come from different float models" if sources else "have no intact report that names their float model"
        raise InputError(f"The folders {cause}. Give the one to compare them with as --against.")
    return sources[0]
