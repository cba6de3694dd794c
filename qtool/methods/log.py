"""Records what was done to each layer, for the report."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum

from qtool.common.errors import abridged


class Fallback(StrEnum):
    """A way in which a layer got less than its recipe asks for. Each value is the wording for the report."""

    UNREACHED = "rounded without data, since the calibration data never reached it"
    SINGULAR = "nearest rounding, since its Hessian is singular at every damping"
    NO_FISHER = "rounded for its own output alone, since no gradient passes through the model"
    NO_DISTILLATION = "not distilled, since no gradient passes through the model"


@dataclass
class Log:
    notes: dict[str, list[str]] = field(default_factory=dict)
    fallbacks: dict[str, list[Fallback]] = field(default_factory=dict)
    expert_tokens: list[int] = field(default_factory=list)
    """The number of calibration tokens that reached the least-used expert, for each MoE module."""

    def note(self, layers: Collection[str], text: str) -> None:
        for name in layers:
            logging.getLogger("qtool").debug("%s: %s", name, text)
            self.notes.setdefault(name, []).append(text)

    def fall_back(self, layers: Collection[str], how: Fallback, detail: str = "") -> None:
        self.note(layers, f"{how} ({detail})" if detail else how.value)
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
        return [f"{abridged(layers)}: {kind}." for kind in kinds if (layers := self.layers_with(kind))]

    def about(self, layer: str | None) -> str | None:
        return "; ".join(self.notes.get(layer or "", ())) or None
