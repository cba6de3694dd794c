"""Describes what is known about one program that opens a quantized model."""

from typing import NamedTuple


class Loader(NamedTuple):
    claims: list[tuple[str, bool]]
    """Statements about the loader, each with True if a test covers it and False if it was read from its source."""
    command: str | None = None
    """The command line that runs the model, with a `{folder}` placeholder."""
    min_compute_capability: float | None = None
    max_tensor_parallel: int | None = None
    max_compute_capability: float | None = None


OPENS = Loader([("opens it", True)])
