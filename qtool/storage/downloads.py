"""Downloads a hub model's weight files in the background, while the job works on those that have arrived."""

import atexit
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from qtool.common.progress import announce, tracked
from qtool.storage import hub


class Downloads:
    def __init__(self, name: str, commit: str, folder: Path, files: Sequence[str], digests: Mapping[str, str]) -> None:
        self._name = name
        self._commit = commit
        self._digests = digests
        self._locks = {file: threading.Lock() for file in files}
        self._absent = [file for file in files if not (folder / file).exists()]
        self._failures: dict[str, Exception] = {}

    @property
    def is_unfinished(self) -> bool:
        return bool(self._absent)

    def fetch(self, file: str) -> None:
        """Returns once the file is here and has the right checksum. Any thread may ask, and one of them downloads."""
        with self._locks[file]:
            if file in self._failures:
                raise self._failures[file]
            if file in self._absent:
                hub.remove_partial_downloads(self._name)
                # A background thread ends with the process, and cannot clean up after itself.
                clean_up = atexit.register(partial(hub.remove_partial_downloads, self._name, self._digests.get(file)))
                try:
                    hub.download(self._name, self._commit, file, self._digests.get(file))
                except Exception as error:
                    self._failures[file] = error
                    raise
                finally:
                    atexit.unregister(clean_up)
                self._absent.remove(file)

    def fetch_all(self) -> None:
        if self._absent:
            for file in tracked("Downloading", list(self._absent)):
                self.fetch(file)

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        """Downloads the missing files in a thread while the context runs. If its body fails, no new file is started."""
        if len(self._absent) < 2:  # nothing to work on meanwhile
            self.fetch_all()
            yield
            return
        announce(f"Downloading {len(self._absent)} weight files. Work starts on the first while the rest arrive.")
        is_over = threading.Event()
        threading.Thread(target=self._fetch_until, args=[is_over], daemon=True).start()
        try:
            yield
            self.fetch_all()
        finally:
            is_over.set()

    def _fetch_until(self, is_over: threading.Event) -> None:
        with suppress(Exception):  # it is raised again for whoever reads the file
            for file in list(self._absent):
                if not is_over.is_set():
                    self.fetch(file)
