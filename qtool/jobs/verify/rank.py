"""Ranks several quantized versions of one model by their KL on the same inputs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from qtool.common.devices import resolve_device
from qtool.common.errors import InputError, abridged, machine_faults, raise_if_out_of_memory
from qtool.common.progress import announce
from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.suite import plan_suite
from qtool.inputs.feeder import Feeder
from qtool.jobs.integrity import damage, strays
from qtool.jobs.private_record import located_report
from qtool.jobs.verify.reference import FloatName, Reference, is_gguf_file, report_of_file, was_calibrated
from qtool.outputs.gguf.agreement.settings import check_settings
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.written import Written, has_model
from qtool.pages.report_page import is_ranking_page, ranking_page
from qtool.schema.options import CompareOptions
from qtool.schema.report import Ranking, Report, Standing
from qtool.storage.side_files import REPORT_FILE
from qtool.storage.source import Source


class _Entry(NamedTuple):
    path: Path
    written: Written | None
    """The result's checkpoint, with only its headers read. None for a GGUF file, which needs its float model first."""
    report: Report | None


@machine_faults()
def rank(paths: Sequence[Path], options: CompareOptions, page: Path) -> Ranking:
    """Scores the models and sorts them by KL, lowest first. One that cannot be scored comes last, with the reason."""
    device = resolve_device(options.device)
    trusted = options.trust_remote_code
    if device.type == "meta":
        raise InputError("Nothing can be compared on meta. Use another --device.")
    if absent := [str(path) for path in paths if not (path.is_dir() or is_gguf_file(path))]:
        raise InputError(f"There is no folder {abridged(absent)}. Give quantized models' folders, or .gguf files.")
    if not page.parent.is_dir() or page.is_dir():
        raise InputError(f"{page} cannot be a file. Give --html a file's name, in a folder that exists.")
    if page.exists() and not is_ranking_page(page):
        raise InputError(f"{page} is not a chart by qtool, so it is not replaced. Give --html another name.")
    entries: list[_Entry] = []
    scored: list[Standing] = []
    failed: list[Standing] = []
    for path in dict.fromkeys(paths):
        with _noting_failure(path, failed):
            entries += _entries(path, trusted)
    name = _float_name([entry.report for entry in entries if entry.report], options)
    source = name.fetched(trusted=trusted)
    evaluator: Evaluator | None = None
    for entry in entries:
        path, _, report = entry
        written = None
        with _noting_failure(path, failed):
            reference, written = _with_reference(entry, source, trusted)
        if written is None:
            continue
        if evaluator is None:
            feeder = Feeder(source.folder, reference.skeleton, options.text_column)
            inputs = feeder.inputs("evaluation", options.eval, options.eval_samples, options.seq_len)
            packed = max(each.written.weight_bytes if each.written else 0 for each in entries)
            suite = plan_suite(source.folder, reference.skeleton, inputs, options, device, packed, unasked=False)
            evaluator = reference.evaluator(suite, device)
        (found,) = evaluator.judge([written], calibrated=was_calibrated(report))
        standing = Standing(
            folder=str(path),
            format=written.layout.name,
            scheme=written.scheme,
            method=report.method if report else None,
            output_bytes=written.weight_bytes,
            error="Its outputs hold NaN or infinity." if found.kl is None else None,
            **found.model_dump(include=set(Standing.model_fields)),
        )
        (failed if standing.error else scored).append(standing)
    scored.sort(key=lambda each: (each.kl, each.output_bytes))
    for place, standing in enumerate(scored):
        standing.best_for_size = all(better.output_bytes > standing.output_bytes for better in scored[:place])
    description = evaluator.suite.inputs.description if evaluator else None
    against = name.adapter or name.source
    ranking = Ranking(ok=not failed, against=against, measured_on=description, folders=[*scored, *failed])
    if os.access(page.parent, os.W_OK):
        page.write_text(ranking_page(ranking), encoding="utf-8")
        ranking.page = str(page)
    else:
        announce(f"There is no permission to write {page}. Give another place with --html.")
    return ranking


@contextmanager
def _noting_failure(path: Path, failed: list[Standing]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise_if_out_of_memory(error)
        failed.append(Standing(folder=str(path), error=str(error)))


def _entries(path: Path, trusted: bool) -> list[_Entry]:
    """Returns an entry for each model in a folder, or one for a GGUF file."""
    if is_gguf_file(path):
        return [_Entry(path, None, report_of_file(path))]
    report = located_report(path) if (path / REPORT_FILE).exists() else None
    if report and (faults := damage(path, report) | strays(path, report)):
        raise InputError(f"It is damaged: {abridged(faults.values())}.")
    entries = []
    for variant in report.by_variant() if report else [None]:
        written = Written.open(path, trusted=trusted, variant=variant)
        if not has_model(written):
            raise InputError("It holds bare weights, with no model to run.")
        entries.append(_Entry(path / written.checkpoint.weight_files[0] if variant else path, written, report))
    return entries


def _with_reference(entry: _Entry, source: Source, trusted: bool) -> tuple[Reference, Written]:
    path, written, _ = entry
    if written is None:
        reference = Reference.alone(source, trusted=trusted)
        written = reference.gguf_file(path)
        check_settings(GgufModel.open(path), reference.skeleton, source.folder)
        return reference, written
    reference = Reference.of(source, written, trusted=trusted)
    if added := abridged(reference.unexplained(written)):
        raise InputError(f"qtool cannot tell what {added} would do to the model.")
    return reference, written


def _float_name(reports: list[Report], options: CompareOptions) -> FloatName:
    if options.against:
        return FloatName.given(options.against, options.adapter, reports)
    sources = list(dict.fromkeys(map(FloatName.of, reports)))
    if len(sources) != 1:
        cause = "come from different float models" if sources else "have no intact report that names their float model"
        raise InputError(f"The folders {cause}. Give the one to compare them with as --against.")
    return sources[0]
