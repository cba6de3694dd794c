"""What was done to each layer, for the report."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum, auto

from qtool.common.errors import abridged


class Fallback(StrEnum):
    """A way in which a layer got less than its recipe asks for."""

    UNREACHED = auto()
    SINGULAR = auto()
    NO_GUIDE = auto()
    NO_DISTILLATION = auto()

    @property
    def wording(self) -> str:
        return _WORDINGS[self]


_WORDINGS = {
    Fallback.UNREACHED: "rounded without data, since the calibration data never reached it",
    Fallback.SINGULAR: "nearest rounding, since its Hessian is singular at every damping",
    Fallback.NO_GUIDE: "rounded for its own output alone, since no gradient passes through the model",
    Fallback.NO_DISTILLATION: "not distilled, since no gradient passes through the model",
}


@dataclass
class Log:
    notes: dict[str, list[str]] = field(default_factory=dict)
    fallbacks: dict[str, list[Fallback]] = field(default_factory=dict)
    expert_tokens: list[int] = field(default_factory=list)
    """For each module of experts, how many calibration tokens reached its least-used one."""

    def note(self, layers: Collection[str], text: str) -> None:
        for name in layers:
            logging.getLogger("qtool").debug("%s: %s", name, text)
            self.notes.setdefault(name, []).append(text)

    def fall_back(self, layers: Collection[str], how: Fallback, detail: str = "") -> None:
        self.note(layers, f"{how.wording} ({detail})" if detail else how.wording)
        for name in layers:
            self.fallbacks.setdefault(name, []).append(how)

    def extend(self, other: "Log") -> None:
        self.expert_tokens += other.expert_tokens
        for name, notes in other.notes.items():
            self.notes.setdefault(name, []).extend(notes)
        for name, fallbacks in other.fallbacks.items():
            self.fallbacks.setdefault(name, []).extend(fallbacks)

    def layers_with(self, *kinds: Fallback) -> list[str]:
        return [name for name, found in self.fallbacks.items() if set(found) & set(kinds)]

    def warnings(self, *kinds: Fallback) -> list[str]:
        return [f"{abridged(layers)}: {kind.wording}." for kind in kinds if (layers := self.layers_with(kind))]

    def about(self, layer: str | None) -> str | None:
        return "; ".join(self.notes.get(layer or "", ())) or None
