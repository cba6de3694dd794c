"""Parses users' YAML files, with limits on size, depth and alias expansion."""

from pathlib import Path
from typing import Any

import yaml

from qtool.common.errors import InputError, first_line
from qtool.common.validation import read_text

LIMIT_BYTES = 1 << 20
LIMIT_DEPTH = 32
LIMIT_VALUES = 200_000
"""The most values that a YAML file may hold once its aliases are expanded."""


def read_yaml(path: Path, what: str) -> Any:
    text = read_text(path, what, LIMIT_BYTES)
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{what.capitalize()} {path}{line}: {error.problem}. Fix the YAML.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{what.capitalize()} {path}: {first_line(error)}. Fix the YAML.") from error


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        mark = self.peek_event().start_mark
        before = self._values
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > LIMIT_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests deeper than the limit of {LIMIT_DEPTH}", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias with no size yet stands inside what it names, and so is endless.
        self._values += self._sizes.get(id(node), LIMIT_VALUES) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > LIMIT_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it passes the limit of {LIMIT_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Builds a YAML mapping and rejects a repeated key, which PyYAML would silently overwrite."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)
