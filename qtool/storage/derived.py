"""Provides a view of a checkpoint in which some tensors are computed from the stored ones as they are read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from qtool.storage.checkpoint import Checkpoint, Header, Spec


@dataclass(frozen=True)
class Derivation:
    sources: tuple[str, ...]
    spec: Spec
    compute: Callable[[], Tensor]
    compute_entry: Callable[[int], Tensor] | None = None
    """Computes one entry along the first dimension, so that reading one expert does not compute its whole stack."""


@dataclass(frozen=True)
class Derived(Checkpoint):
    base: Checkpoint
    derivations: Mapping[str, Derivation]

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        if name not in self.derivations:
            return self.base.read(name, index, mapped=mapped)
        derivation = self.derivations[name]
        if index is not None and derivation.compute_entry:
            return derivation.compute_entry(index)
        tensor = derivation.compute()
        return tensor if index is None else tensor[index]

    def stored_places(self, name: str) -> list[tuple[Path, str]]:
        sources = self.derivations[name].sources if name in self.derivations else [name]
        return [place for source in sources for place in self.base.stored_places(source)]

    @property
    def weight_files(self) -> list[str]:
        return self.base.weight_files

    @property
    def stored_specs(self) -> Header:
        return self.base.stored_specs

    def is_derived(self, name: str) -> bool:
        return name in self.derivations

    def made_from(self, stored: str) -> list[str]:
        kept = (self._successors.get(name, [name]) for name in self.base.made_from(stored))
        return [name for names in kept for name in names if name in self.specs]

    @cached_property
    def _successors(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, derivation in self.derivations.items():
            for source in derivation.sources:
                found.setdefault(source, []).append(name)
        return found


def derive(base: Checkpoint, derivations: Mapping[str, Derivation], dropped: Collection[str] = ()) -> Checkpoint:
    """Returns a view of `base` with the derived tensors in place of their sources, and without those `dropped`."""
    gone = {*dropped, *(source for derivation in derivations.values() for source in derivation.sources)}
    if not gone:
        return base
    specs = {name: spec for name, spec in base.specs.items() if name not in gone}
    specs |= {name: derivation.spec for name, derivation in derivations.items()}
    files = base.files | {name: base.files[derivation.sources[0]] for name, derivation in derivations.items()}
    return Derived(base.folder, specs, files, base, derivations)
