"""An output folder appears whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """An empty folder that becomes `output` if the block ends well. Its parent is free for scratch files."""
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, so that publishing is a rename within one file system.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as workspace:
        folder, displaced = Path(workspace, "new"), Path(workspace, "old")
        folder.mkdir()
        before = _listing(output)
        yield folder
        _flush(folder)
        if _listing(output) != before:
            raise FileExistsError(f"Something else wrote to {output} during the run, and was left as it is")
        try:
            if output.exists():
                output.rename(displaced)
            folder.rename(output)
        except BaseException:
            if displaced.exists() and not output.exists():
                displaced.rename(output)
            raise


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def free_bytes(output: Path) -> int:
    return shutil.disk_usage(nearest_existing(output)).free


def _listing(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
