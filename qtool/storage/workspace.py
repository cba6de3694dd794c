"""Builds an output in a hidden folder beside its destination, so that it appears atomically, by one rename."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from qtool.common.errors import InputError
from qtool.storage.disk import flush, flush_tree, remove


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.root = output.with_name(f".{output.name}.qtool-partial")
        self.folder = self.root / "new"
        """The folder that is renamed to become the output."""
        self.scratch = self.root / "scratch"
        self.progress_file = self.root / "progress.json"
        self.delivered = self.root / "shards"
        """The folder for weight files that other machines have finished."""
        self._displaced = self.root / "old"
        self._seen: dict[Path, int] = {}

    @contextmanager
    def claimed(self, wait_seconds: float = 0) -> Iterator[None]:
        """Locks the output, with an OS lock that a crash releases. On exit it removes all but resumable work."""
        path = self.output.with_name(f".{self.output.name}.qtool-lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path).acquire(timeout=wait_seconds)
        except Timeout as error:
            raise InputError(
                f"Another run of qtool is writing {self.output}. Wait for it, or choose another folder with -o."
            ) from error
        with held:
            try:
                self._tidy()
                self._seen = _listing(self.output)
                yield
            finally:
                with suppress(OSError):  # the next run tidies what this one could not
                    self._tidy()
                    path.unlink()

    @property
    def used_bytes(self) -> int:
        files = (path.stat() for path in self.root.rglob("*") if path.is_file())
        return sum(min(file.st_size, getattr(file, "st_blocks", file.st_size) * 512) for file in files)

    def start_afresh(self) -> None:
        remove(self.progress_file)  # first, so that it never speaks of files that are gone
        for path in set(self.root.glob("*")) - {self.delivered, self.scratch}:
            remove(path)
        self.root.mkdir(exist_ok=True)
        if self.output.exists():  # so that work on a private folder is private too
            self.root.chmod(stat.S_IMODE(self.output.stat().st_mode) | stat.S_IRWXU)
        self.folder.mkdir()

    def link(self, present: str, file: str) -> None:
        """Links a file of the current output into the new one, under the name `file`. The current one is untouched."""
        if (self.output / present).is_symlink():  # a relative one would lead nowhere from here
            (self.folder / file).symlink_to((self.output / present).resolve())
        else:
            _link(self.output / present, self.folder / file)

    def publish(self, kept: Mapping[str, str]) -> None:
        """Moves the new output into place. `kept` maps the user's own files in the old output to their new names."""
        flush_tree(self.folder)
        for file, name in kept.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            _link(self.output / file, self.folder / name)
        flush(self.folder)
        self._copy_permissions()
        if _listing(self.output) != self._seen:
            raise FileExistsError(f"Something else wrote to {self.output} during the run, and was left as it is")
        remove(self.delivered)
        if self.output.exists():
            self.output.rename(self._displaced)
        self.folder.rename(self.output)
        with suppress(OSError):  # it is published, and a power cut could at worst undo the rename
            flush(self.output.parent)

    def _copy_permissions(self) -> None:
        """Gives each new file and folder the mode and the group of the one that it replaces."""
        for new in (*self.folder.rglob("*"), self.folder):
            old = self.output / new.relative_to(self.folder)
            if old.exists() and not (old.is_symlink() or new.is_symlink()) and old.is_dir() == new.is_dir():
                with suppress(OSError, AttributeError):  # only a member of a group may give it a file
                    os.chown(new, -1, old.stat().st_gid)
                with suppress(PermissionError):  # a file system with no modes
                    (shutil.copystat if new.is_dir() else shutil.copymode)(old, new)

    def _tidy(self) -> None:
        if self._displaced.exists() and self.folder.exists() and not self.output.exists():
            self._displaced.rename(self.output)  # a run ended between the two renames
        remove(self.scratch)
        remove(self._displaced)
        if not (self.delivered.exists() or (self.folder.exists() and self.progress_file.exists())):
            remove(self.root)


def _link(present: Path, new: Path) -> None:
    """Hard-links a file, which costs no space and keeps its dates, or else copies it. A folder is created empty."""
    if present.is_dir() and not present.is_symlink():
        new.mkdir(exist_ok=True)
        return
    try:
        os.link(present, new, follow_symlinks=False)
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):  # a file system with no hard links
        shutil.copy2(present, new, follow_symlinks=False)
        flush(new)


def _listing(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}
