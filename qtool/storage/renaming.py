"""Corrects, on reading, the tensor names that a tool got wrong as it saved a model."""

import re
from functools import partial

from qtool.storage.checkpoint import Checkpoint
from qtool.storage.derived import Derivation, derive

_STRAY_PARTS = {
    r"_orig_mod\.": "The prefix _orig_mod., which torch.compile adds, is dropped from the tensors' names.",
    r"(?<=^model\.)(language_model\.)+(?=(visual|vision_tower|language_model)\.)": (
        "Some tensors were saved with a stray language_model. in their names, which is dropped."
    ),
}
"""Maps a regex for a stray part of a tensor's name to the note that tells the user it was dropped."""


def with_right_names(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """Returns the checkpoint without the stray parts in its names, and notes on what was dropped."""
    notes = [note for pattern, note in _STRAY_PARTS.items() if any(re.search(pattern, n) for n in checkpoint.specs)]
    derivations = {}
    for name, spec in checkpoint.specs.items() if notes else ():
        right = name
        for pattern in _STRAY_PARTS:
            right = re.sub(pattern, "", right)
        if right not in checkpoint.specs:
            read = partial(checkpoint.read, name)
            derivations[right] = Derivation((name,), spec, read, compute_entry=read)
    return derive(checkpoint, derivations), notes
