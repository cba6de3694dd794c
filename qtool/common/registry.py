"""A registry of implementations by name. Each is imported on first use, so checking a name never loads torch."""

from collections import UserDict
from pkgutil import resolve_name
from typing import Any, TypeVar

Entry = TypeVar("Entry")


class Registry(UserDict[str, Entry]):
    def __init__(self, homes: dict[str, Any]) -> None:
        self.data = homes  # "module:attribute" by name

    def __getitem__(self, name: str) -> Entry:
        return resolve_name(str(self.data[name]))
