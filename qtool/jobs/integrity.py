"""Whether a folder still holds the bytes that its report records."""

from pathlib import Path

from qtool.common.progress import tracked
from qtool.outputs.catalog import LAYOUTS
from qtool.schema.report import Report, seal_holds
from qtool.storage.checkpoint import CONFIG_FILE, INDEX_FILES
from qtool.storage.disk import checksum
from qtool.storage.side_files import REPORT_FILE, is_read_by_loaders
from qtool.storage.source import folder_files

_LOADED = (".safetensors", ".bin", "adapter_config.json", *INDEX_FILES)


def checksums(folder: Path) -> dict[str, str]:
    files = sorted(set(folder_files(folder)) - {REPORT_FILE})
    return {file: checksum(folder / file) for file in tracked("Checksums", files)}


def damage(folder: Path, report: Report) -> dict[str, str]:
    """What is wrong with each file that is lost or changed, and with each stray one that a loader might pick up."""
    found = checksums(folder)
    for recorded, present in _renamed(found, report).items():
        found[recorded] = found.pop(present)
    faults = {
        file: f"{file} has changed" if file in found else f"{file} is missing"
        for file, digest in report.files.items()
        if found.get(file) != digest
    }
    for file in found.keys() - report.files.keys():
        if _is_loaded(file, report):
            faults[file] = f"{file} is a stray"
        elif is_read_by_loaders(file):
            faults[file] = f"{file} was added, and a loader would use it"
    return faults | ({} if seal_holds(report, folder) else {REPORT_FILE: f"{REPORT_FILE} has changed"})


def renamed_files(folder: Path, report: Report) -> dict[str, str]:
    """The present name of each GGUF file that has a new one. Nothing else in the folder goes by those names."""
    return _renamed(
        {path.name: checksum(path) for path in folder.glob("*.gguf") if path.name not in report.files}, report
    )


def _renamed(found: dict[str, str], report: Report) -> dict[str, str]:
    new = {digest: file for file, digest in found.items() if _is_gguf(file) and file not in report.files}
    lost = (file for file in report.files if _is_gguf(file) and file not in found)
    return {file: new[report.files[file]] for file in lost if report.files[file] in new}


def _is_gguf(file: str) -> bool:
    return "/" not in file and file.endswith(".gguf")


def additions(folder: Path, report: Report) -> list[Path]:
    """The files and folders that someone else has put into a result, strays aside."""
    own = {folder / file for file in (*report.files, REPORT_FILE)}
    parents = {parent for path in own for parent in path.parents} & {folder, *folder.rglob("*")}
    others = (path for parent in parents if parent.is_dir() for path in parent.iterdir())
    return [p for p in others if p not in own | parents and not _is_loaded(p.relative_to(folder).as_posix(), report)]


def _is_loaded(file: str, report: Report) -> bool:
    own_suffix = LAYOUTS[report.format].weight_suffix if report.format in LAYOUTS else _LOADED[0]
    is_weights = file.endswith((*_LOADED, own_suffix))
    return "/" not in file and (is_weights or file == CONFIG_FILE)
