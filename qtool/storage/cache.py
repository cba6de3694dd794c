"""A private cache of measurements that later runs can reuse. The least recently used files go first."""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from qtool.common.errors import InputError
from qtool.storage.disk import checksum, free_bytes
from qtool.version import VERSION

_DEFAULT_LIMIT = "10GB"
_SHARE_OF_FREE_SPACE = 0.25


def cache_key(*parts: object) -> str:
    """Returns the key of a measurement, from JSON values that describe everything it depends on."""
    return hashlib.sha256(json.dumps([VERSION, *parts]).encode()).hexdigest()


def fetch(key: str, destination: Path) -> bool:
    """Copies a cached file to `destination`. Returns False if there is none, or if it is damaged."""
    if not _limit():
        return False
    with suppress(OSError):
        for entry in _folder().glob(f"{key}.*"):
            shutil.copyfile(entry, destination)
            if checksum(destination) == entry.suffix[1:]:
                entry.touch()
                return True
            entry.unlink()
    return False


def keep(key: str, file: Path) -> None:
    """Copies a file into the cache if there is room. A cache that cannot be written does not fail the run."""
    limit = _limit()
    size = file.stat().st_size
    if size > limit:
        return
    with suppress(OSError):
        folder = _folder()
        _shrink(folder, limit - size)
        if size <= _SHARE_OF_FREE_SPACE * free_bytes(folder):
            descriptor, partial = tempfile.mkstemp(dir=folder)
            os.close(descriptor)
            shutil.copyfile(file, partial)
            Path(partial).replace(folder / f"{key}.{checksum(file)}")


def _shrink(folder: Path, limit: int) -> None:
    total = 0
    for entry in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        total += entry.stat().st_size
        if total > limit:
            entry.unlink(missing_ok=True)


def _limit() -> int:
    given = os.environ.get("QTOOL_CACHE_SIZE") or _DEFAULT_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(given)
    except ValidationError:
        raise InputError(f"QTOOL_CACHE_SIZE is '{given}'. Give a size such as 20GB, or 0 for no cache.") from None


def _folder() -> Path:
    try:
        folder = cached_assets_path("qtool", "measurements")
    except ValueError as error:  # a file is in the way
        raise NotADirectoryError(error) from error
    folder.chmod(0o700)  # the measurements are derived from the user's text
    return folder
