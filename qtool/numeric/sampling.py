"""Evenly spaced samples."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread(length: int, most: int) -> slice:
    """At most `most` of `length` items. The slice's step is how many items each stands for."""
    return slice(None, None, max(1, -(-length // most)))


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Exactly `count` of the items, or all of them."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
