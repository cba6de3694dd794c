"""Finds the files that a user added to an earlier result, or edited there. A new result keeps all of them."""

import itertools
import os
from collections.abc import Collection
from pathlib import Path

from qtool.common.errors import InputError, abridged
from qtool.jobs.integrity import damage
from qtool.schema.report import Report
from qtool.storage.disk import checksum
from qtool.storage.side_files import REPORT_FILE, is_for_editing


def added_files(folder: Path, earlier: Report) -> list[str]:
    """Lists the files that qtool did not write, with hidden ones and empty folders. A link to a folder is one file."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        paths = [Path(parent, name) for name in (*files, *links)] if files or folders else [Path(parent)]
        found += [path.relative_to(folder).as_posix() for path in paths]
    starting_points = (file for file in earlier.files if is_for_editing(file) and (folder / file).is_file())
    edited = {file for file in starting_points if checksum(folder / file) != earlier.files[file]}
    own = {*earlier.files, REPORT_FILE} - edited
    return sorted(file for file in found if file not in own or (folder / file).is_dir())


def check_names_are_free(folder: Path, added: Collection[str], written: Collection[str]) -> None:
    """Refuses to overwrite a user's file. Some file systems ignore case, so the disk decides which names collide."""
    files = [folder / file for file in written if not is_for_editing(file)]
    folders = {folder / parent for file in written for parent in Path(file).parents[:-1]}

    def is_in_the_way(path: Path) -> bool:
        if any(_is_same_entry(own, file) for own in (path, *path.parents) for file in files):
            return True
        is_an_empty_folder = path.is_dir() and not path.is_symlink()
        return not is_an_empty_folder and any(_is_same_entry(path, each) for each in folders)

    # Narrowed first, since a user's .git or .cache may hold many thousands of files.
    tops = {Path(file).parts[0].casefold() for file in written}
    taken = [file for file in added if Path(file).parts[0].casefold() in tops and is_in_the_way(folder / file)]
    if taken:
        raise InputError(
            f"{folder} holds {abridged(taken, 8)}, which qtool did not write and would have to replace. "
            "Move that away, or choose another folder with -o."
        )


def edited_files(folder: Path, earlier: Report) -> dict[str, str]:
    """Maps each file that was edited or damaged, which look alike, to a free name under which to keep it."""
    return {file: _free_name(folder, file) for file in damage(folder, earlier) if (folder / file).is_file()}


def _free_name(folder: Path, file: str) -> str:
    names = (f"{file}.changed{count if count > 1 else ''}" for count in itertools.count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def _is_same_entry(one: Path, other: Path) -> bool:
    if one == other:
        return True
    if str(one).casefold() != str(other).casefold() or not (os.path.lexists(one) and os.path.lexists(other)):
        return False
    return os.path.samestat(one.lstat(), other.lstat())
