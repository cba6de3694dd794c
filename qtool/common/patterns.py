"""Matches the glob patterns with which users select modules."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

_PATTERNS_KEY = None


def matches(pattern: str, name: str) -> bool:
    """True if a glob matches whole parts of a dotted name: `layers.1` matches `m.layers.1.mlp`, not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class PatternSet:
    """A trie of globs by their literal first parts, to match hundreds of them against an MoE's 30,000 names."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._tree: dict[str | None, Any] = {}
        for pattern in dict.fromkeys(patterns):
            node = self._tree
            for part in takewhile(lambda part: not set(part) & set("*?["), pattern.split(".")):
                node = node.setdefault(part, {})
            node.setdefault(_PATTERNS_KEY, []).append(pattern)

    def matching(self, name: str) -> list[str]:
        parts = name.split(".")
        candidates = list(self._tree.get(_PATTERNS_KEY, ()))
        for start in (index for index, part in enumerate(parts) if part in self._tree):
            node = self._tree
            for part in parts[start:]:
                if part not in node:
                    break
                node = node[part]
                candidates += node.get(_PATTERNS_KEY, ())
        return [pattern for pattern in candidates if matches(pattern, name)]
