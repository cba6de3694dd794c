"""Whether a folder still holds the bytes that its report records."""

from pathlib import Path

from qtool.progress import tracked
from qtool.report import Report
from qtool.storage.checkpoint import INDEX_FILE
from qtool.storage.side_files import REPORT_FILE
from qtool.storage.source import folder_files
from qtool.storage.staging import checksum


def checksums(folder: Path) -> dict[str, str]:
    files = sorted(set(folder_files(folder)) - {REPORT_FILE})
    return {file: checksum(folder / file) for file in tracked("Checksums", files)}


def damage(folder: Path, report: Report) -> list[str]:
    """Each file that is lost or changed, and each stray one that a loader might pick up."""
    found = checksums(folder)
    faults = [
        f"{file} has changed" if file in found else f"{file} is missing"
        for file, digest in report.files.items()
        if found.get(file) != digest
    ]
    strays = [file for file in found if file not in report.files]
    return faults + [f"{file} is a stray" for file in strays if file.endswith((".safetensors", ".bin", INDEX_FILE))]
