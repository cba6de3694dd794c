"""What is known of one program that opens a result."""

from typing import NamedTuple


class Loader(NamedTuple):
    claims: list[tuple[str, bool]]
    """Each with whether a test covers it. The others were read from the loader's source."""
    command: str | None = None
    """With `{folder}` in it."""
    min_compute_capability: float | None = None
    max_tensor_parallel: int | None = None
    max_compute_capability: float | None = None


OPENS = Loader([("opens it", True)])
