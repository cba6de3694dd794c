"""Checks the files of an output folder against the checksums in its report."""

from pathlib import Path

from qtool.common.progress import tracked
from qtool.schema.report import Report, seal_holds
from qtool.storage.checkpoint import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILES, WEIGHT_FILES
from qtool.storage.disk import checksum
from qtool.storage.side_files import REPORT_FILE, is_for_editing, is_read_by_loaders
from qtool.storage.source import folder_files


def checksums(folder: Path) -> dict[str, str]:
    files = sorted(set(folder_files(folder)) - {REPORT_FILE})
    return {file: checksum(folder / file) for file in tracked("Checksums", files)}


def damage(folder: Path, report: Report) -> dict[str, str]:
    """Returns a message, by file name, for each file that qtool wrote and that is now missing or changed."""
    renamed = renamed_files(folder, report)
    faults = {}
    checked = [file for file in report.files if file not in renamed and not is_for_editing(file)]
    for file in tracked("Checksums", checked):
        if not (folder / file).is_file():
            faults[file] = f"{file} is missing"
        elif checksum(folder / file) != report.files[file]:
            faults[file] = f"{file} has changed"
    return faults | ({} if seal_holds(report, folder) else {REPORT_FILE: f"{REPORT_FILE} has changed"})


def strays(folder: Path, report: Report) -> dict[str, str]:
    """Returns a message, by file name, for each added file that a loader would pick up. llama.cpp picks up none."""
    faults = {}
    for file in sorted(folder_files(folder, lambda file: False).keys() - report.files.keys()):
        # With no index, vLLM reads every safetensors file in the folder.
        is_weights = file in WEIGHT_FILES or ("/" not in file and file.endswith(".safetensors"))
        if is_weights or file in (CONFIG_FILE, ADAPTER_CONFIG_FILE, *INDEX_FILES) or is_read_by_loaders(file):
            faults[file] = f"{file} was added, and a loader would use it"
    return faults


def renamed_files(folder: Path, report: Report) -> dict[str, str]:
    """Maps each renamed GGUF file to its new name, found by checksum. No other file refers to these names."""
    lost = [file for file in report.files if file.endswith(".gguf") and not (folder / file).exists()]
    if not lost:
        return {}
    others = (path for path in folder.glob("*.gguf") if path.name not in report.files and path.is_file())
    by_digest = {checksum(path): path.name for path in others}
    return {file: by_digest[report.files[file]] for file in lost if report.files[file] in by_digest}
