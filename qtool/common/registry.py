"""A registry of implementations by name. Each is imported on first use, so checking a name never loads torch."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TypeVar

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    def __init__(self, homes: dict[str, str]) -> None:
        """Takes a mapping from each name to the "module:attribute" of its implementation."""
        self.homes = homes

    def __getitem__(self, name: str) -> Entry:
        return resolve_name(self.homes[name])

    def __contains__(self, name: object) -> bool:
        return name in self.homes

    def __iter__(self) -> Iterator[str]:
        return iter(self.homes)

    def __len__(self) -> int:
        return len(self.homes)
