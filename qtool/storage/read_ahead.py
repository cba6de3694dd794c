"""Brings tensors into the system's file cache ahead of their use, so that the disk works while a block is computed."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from qtool.storage.checkpoint import Checkpoint
from qtool.storage.pickled import is_pickled

_PIECE_BYTES = 8 << 20


class Reader:
    """Nothing depends on it. Whatever goes wrong here goes wrong again, and is reported, when the tensor is read."""

    def __init__(self, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> None:
        self._checkpoint, self._thread = checkpoint, thread
        self._piece, self._header = memoryview(bytearray(_PIECE_BYTES)), lru_cache(maxsize=2)(_header)

    def expect(self, names: Iterable[str]) -> Future[None]:
        places = dict.fromkeys(place for name in names for place in self._checkpoint.stored_places(name))
        return self._thread.submit(self._read, [(path, name) for path, name in places if not is_pickled(path)])

    def _read(self, places: list[tuple[Path, str]]) -> None:
        for path, name in places:
            data_start, entries = self._header(path)
            start, end = entries[name]["data_offsets"]
            with path.open("rb", buffering=0) as file:
                file.seek(data_start + start)
                for place in range(start, end, _PIECE_BYTES):
                    file.readinto(self._piece[: end - place])


@contextmanager
def reading_ahead(checkpoint: Checkpoint) -> Iterator[Reader]:
    thread = ThreadPoolExecutor(1)
    try:
        yield Reader(checkpoint, thread)
    finally:
        thread.shutdown(cancel_futures=True)


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the entries. The safetensors library does not tell a tensor's place."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))
