"""Other libraries' versions, their settings and their chatter."""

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
    """Before they are imported, in the programs that qtool starts. As a library, qtool leaves this to its caller."""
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
    """Their objects are never garbage, and looking through them takes a third of the time of importing them."""
    is_first = "torch" not in sys.modules
    with keeping_garbage():
        yield
        if is_first:
            gc.freeze()


@contextmanager
def keeping_garbage() -> Iterator[None]:
    """For a plan. A large mixture's makes a million objects that last, and looking through them is a fifth of it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
