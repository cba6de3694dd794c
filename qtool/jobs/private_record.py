"""Keeps the unredacted report, with paths and prompts, in a local cache outside the output folder."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from qtool.common.errors import InputError, first_line
from qtool.pages.report_page import PAGE_FILE, report_page
from qtool.schema.report import Report, read_report
from qtool.storage.side_files import REPORT_FILE

_OUTPUT_PATH_FILE = "location"


def keep_private_record(report: Report, output: Path, *, with_a_page: bool) -> None:
    """Writes the unredacted report to the local cache. A failure adds a note, and does not fail the run."""
    assert report.private_record
    try:
        folder = _records() / report.private_record
        folder.mkdir(mode=0o700)  # several users may share one cache
        (folder / _OUTPUT_PATH_FILE).write_bytes(os.fsencode(output))
        if with_a_page:
            (folder / PAGE_FILE).write_text(report_page(report), encoding="utf-8")
            report.page = str(folder / PAGE_FILE)
        (folder / REPORT_FILE).write_text(report.to_json(), encoding="utf-8")
    except (OSError, ValueError) as error:
        report.notes.append(
            f"The private record (the report with local paths) could not be kept ({first_line(error)}), so "
            "`qtool verify` needs --against for a local source. Set HF_ASSETS_CACHE to a folder that can be written."
        )


def remove_private_record(report: Report, output: Path) -> None:
    """Removes the cached report of a result that has left `output`, unless that was a copy of one that remains."""
    if not report.private_record:
        return
    with suppress(OSError):
        folder = _records() / report.private_record
        with suppress(InputError, OSError):
            original = Path(os.fsdecode((folder / _OUTPUT_PATH_FILE).read_bytes()))
            if original != output and read_report(original).private_record == report.private_record:
                return
        shutil.rmtree(folder)


def private_record(public: Report) -> Report | None:
    with suppress(InputError, OSError, ValueError):
        return read_report(_records() / public.private_record) if public.private_record else None
    return None


def located_report(folder: Path) -> Report:
    """Reads a folder's report, and restores the paths of its source and evaluation text from the local cache."""
    report = read_report(folder)
    if (record := private_record(report)) is None:
        return report
    report.source = record.source
    report.adapter = record.adapter
    report.method = record.method
    if report.evaluation_text and record.evaluation_text:
        report.evaluation_text.file = record.evaluation_text.file
        report.evaluation_text.column = record.evaluation_text.column
    return report


def _records() -> Path:
    return cached_assets_path("qtool", "reports")
