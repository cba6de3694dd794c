"""Provides file helpers: checksums, free space, and writes that survive a power cut."""

import hashlib
import os
import shutil
from pathlib import Path

_SAMPLES = 64
_SAMPLE_BYTES = 4096


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_checksum(path: Path) -> str:
    """Returns a quick SHA-256 of a few samples that are spread evenly over a file."""
    digest = hashlib.sha256()
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def free_bytes(output: Path) -> int:
    return shutil.disk_usage(nearest_existing(output)).free


def flush(*paths: Path) -> None:
    """Syncs files, or the entries of folders, to disk."""
    for path in paths:
        if path.is_file() or (path.is_dir() and os.name == "posix"):
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def flush_tree(folder: Path) -> None:
    flush(*folder.rglob("*"), folder)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
