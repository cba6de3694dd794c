"""Asks the system to bring tensors into its file cache, so that the disk works while a block is computed."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from qtool.storage.checkpoint import Checkpoint
from qtool.storage.pickled import is_pickled


def read_ahead(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Hints to the OS to prefetch these tensors. A missing or damaged file is ignored until the tensor is read."""
    if not hasattr(os, "posix_fadvise"):
        return
    stored = sorted({place for name in names for place in checkpoint.stored_places(name) if not is_pickled(place[0])})
    for path, tensors in groupby(stored, key=lambda place: place[0]):
        with suppress(OSError, ValueError, KeyError), path.open("rb") as file:
            # The safetensors library does not tell where a tensor lies.
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            for _, name in tensors:
                start, end = header[name]["data_offsets"]
                os.posix_fadvise(file.fileno(), 8 + length + start, end - start, os.POSIX_FADV_WILLNEED)
