"""The interface of an inference engine that can be asked for its tokens and its predictions."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from qtool.outputs.runners import Launch

LISTED_TOKENS = 64
TIMED_TOKENS = 16


class Probe(NamedTuple):
    """What an engine is asked."""

    text: str
    ids: list[int]
    """The tokens that the model's own tokenizer makes of the text."""
    positions: list[int]
    """The engine predicts the token after `ids[:position]`, for each of these rising positions."""
    word_ids: list[int]
    """Every token that is plain letters, for the engine to spell."""


class Observed(NamedTuple):
    """An engine's answers to a probe."""

    version: str
    ids: list[int]
    words: str
    predictions: list[dict[int, float]]
    """The log-probabilities of the `LISTED_TOKENS` likeliest tokens at each position."""
    tokens_per_second: float


class NotChecked(Exception):
    """The engine could not be run here, for a reason that is no fault of the model."""


class EngineFailed(Exception):
    """The engine refused the model, or crashed on it."""


class Engine(ABC):
    name: ClassVar[str]
    """The engine's key in a report's `runs_on`."""
    logits_dtype: ClassVar[torch.dtype]
    """The narrowest dtype in which any of its back ends gives logits."""

    @staticmethod
    @abstractmethod
    def why_missing() -> str | None:
        """Returns what this machine lacks to run the engine, or None if it is installed."""

    @staticmethod
    @abstractmethod
    def observe(weights: Path, launch: Launch | None, probe: Probe, seconds: float) -> Observed:
        """Runs the model whose first weight file is given, with the flags of `launch`, for at most `seconds`."""
