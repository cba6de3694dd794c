"""Evenly spaced samples."""


def spread(length: int, most: int) -> slice:
    """At most `most` of `length` items. The slice's step is how many items each stands for."""
    return slice(None, None, max(1, -(-length // most)))
