"""The patterns with which users name modules."""

from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    """A glob over whole parts of a dotted name: `layers.1` matches `model.layers.1.mlp`, not `model.layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
