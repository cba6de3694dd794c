"""Other libraries' chatter, for the programs that qtool starts. As a library, qtool leaves it to its caller."""

import logging
import os
import sys
import warnings

_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}


def quieten_libraries() -> None:
    """Before they are imported."""
    for variable, value in _QUIET.items():
        os.environ.setdefault(variable, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for name in ("bitsandbytes", "gguf", "matplotlib"):
        logging.getLogger(name).setLevel(logging.ERROR)
