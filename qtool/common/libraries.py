"""Checks the versions of third-party libraries, configures them, and silences their logging."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from packaging.version import Version

_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}


def is_older(package: str, than: str) -> bool:
    return Version(version(package)) < Version(than)


def set_up_libraries() -> None:
    """Configures and silences third-party libraries before their import. Only qtool's own programs call it."""
    for variable, value in _QUIET.items():
        os.environ.setdefault(variable, value)
    # torch then asks Linux for huge pages. With small ones, filling a new tensor is mostly page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for name in ("bitsandbytes", "gguf", "lm_eval", "matplotlib"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """Keeps the garbage collector off the objects of the first torch import, which saves a third of its time."""
    is_first = "torch" not in sys.modules
    with keeping_garbage():
        yield
        if is_first:
            gc.freeze()


@contextmanager
def keeping_garbage() -> Iterator[None]:
    """Pauses garbage collection. Planning a large MoE spends a fifth of its time scanning a million live objects."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
