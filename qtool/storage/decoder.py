"""What every kind of stored source offers: a view of it as a float checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from qtool.storage.checkpoint import Checkpoint


@dataclass(frozen=True)
class Decoder(ABC):
    checkpoint: Checkpoint
    """As the files have it."""
    config: Mapping[str, Any]
    """The source's `quantization_config`, which may be empty."""

    note: ClassVar[str]
    """For the plan: what the float model is, in comparisons with this source."""

    @abstractmethod
    def applies(self) -> bool:
        """From the headers and the config alone."""

    @abstractmethod
    def decoded(self) -> Checkpoint:
        """With tensors that are computed as they are read: see `derived.derive`."""
