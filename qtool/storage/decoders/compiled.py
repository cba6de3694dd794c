"""A model that was saved while `torch.compile` wrapped it, or its blocks, which leaves a mark in the names."""

from functools import partial

from qtool.storage.checkpoint import Checkpoint
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import Derivation, derive

_MARK = "_orig_mod."


class CompiledDecoder(Decoder):
    scheme = "torch.compile"

    def applies(self) -> bool:
        return not self.config and any(_MARK in name for name in self.checkpoint.specs)

    @property
    def note(self) -> str:
        return f"The prefix {_MARK}, which torch.compile adds, is dropped from the tensors' names."

    def decoded(self) -> Checkpoint:
        derivations = {}
        for name, spec in self.checkpoint.specs.items():
            read = partial(self.checkpoint.read, name)
            derivations[name.replace(_MARK, "")] = Derivation((name,), spec, read, compute_entry=read)
        return derive(self.checkpoint, derivations)
