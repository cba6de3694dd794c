"""Takes evenly spaced samples from sequences."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread(length: int, most: int) -> slice:
    """Returns a strided slice that takes at most `most` of `length` items. Each item stands for `step` of them."""
    return slice(None, None, max(1, -(-length // most)))


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
