"""What was done to each layer, for the report."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum, auto

from qtool.common.errors import abridged


class Shortfall(StrEnum):
    """A way in which a layer got less than its recipe asks for."""

    UNREACHED = auto()
    SINGULAR = auto()
    NO_GUIDE = auto()
    NO_DISTILLATION = auto()

    @property
    def wording(self) -> str:
        return _WORDINGS[self]


_WORDINGS = {
    Shortfall.UNREACHED: "rounded without data, since the calibration data never reached it",
    Shortfall.SINGULAR: "nearest rounding, since its Hessian is singular at every damping",
    Shortfall.NO_GUIDE: "rounded for its own output alone, since no gradient passes through the model",
    Shortfall.NO_DISTILLATION: "not distilled, since no gradient passes through the model",
}


@dataclass
class Log:
    notes: dict[str, list[str]] = field(default_factory=dict)
    shortfalls: dict[str, list[Shortfall]] = field(default_factory=dict)
    expert_tokens: list[int] = field(default_factory=list)
    """For each module of experts, how many calibration tokens reached its least-used one."""

    def note(self, layers: Collection[str], text: str) -> None:
        for name in layers:
            logging.getLogger("qtool").debug("%s: %s", name, text)
            self.notes.setdefault(name, []).append(text)

    def fall_short(self, layers: Collection[str], how: Shortfall, detail: str = "") -> None:
        self.note(layers, f"{how.wording} ({detail})" if detail else how.wording)
        for name in layers:
            self.shortfalls.setdefault(name, []).append(how)

    def extend(self, other: "Log") -> None:
        self.expert_tokens += other.expert_tokens
        for name, notes in other.notes.items():
            self.notes.setdefault(name, []).extend(notes)
        for name, shortfalls in other.shortfalls.items():
            self.shortfalls.setdefault(name, []).extend(shortfalls)

    def layers_with(self, *kinds: Shortfall) -> list[str]:
        return [name for name, found in self.shortfalls.items() if set(found) & set(kinds)]

    def warnings(self, *kinds: Shortfall) -> list[str]:
        return [f"{abridged(layers)}: {kind.wording}." for kind in kinds if (layers := self.layers_with(kind))]

    def about(self, layer: str | None) -> str | None:
        return "; ".join(self.notes.get(layer or "", ())) or None
