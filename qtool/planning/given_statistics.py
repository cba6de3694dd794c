"""Statistics that the user gives in place of calibration data: qtool's own file, or llama.cpp's imatrix."""

from abc import ABC, abstractmethod
from pathlib import Path

from qtool.common.errors import abridged
from qtool.methods.statistics.file import check_shapes, other_weights, read_description, read_statistics, weights_digest
from qtool.methods.statistics.model_statistics import SENSITIVITY, ModelStatistics
from qtool.methods.statistics.statistics import Statistics
from qtool.planning.float_model import FloatModel
from qtool.schema.options import QuantizeOptions
from qtool.schema.report import TextEntry
from qtool.storage.checkpoint import read_header
from qtool.storage.disk import checksum


class GivenStatistics(ABC):
    """A file of statistics whose header has been checked against the model."""

    entry: TextEntry
    """The report's description of the file, with a digest of its contents."""
    layers: set[str]
    has_sensitivities = False

    @abstractmethod
    def load(self, model: FloatModel, statistics: ModelStatistics) -> None:
        """Adds the file's contents to empty `statistics`."""

    def notes(self, model: FloatModel, rounded: set[str]) -> list[str]:
        """Lists the linear layers among `rounded` that the file has no statistics for."""
        linear = (name for name, layer in model.outline.layers.items() if layer.kind == "linear")
        if not (lacking := [name for name in linear if name in rounded and name not in self.layers]):
            return []
        return [f"The given statistics lack {len(lacking)} layers, which get nearest rounding: {abridged(lacking)}."]


class StatisticsFile(GivenStatistics):
    def __init__(self, path: Path, model: FloatModel) -> None:
        self._path = path
        described = read_description(path)
        self._description = described
        check_shapes(path, described, model.outline.layers)
        self.layers = {name for shared in described.inputs for name in shared.layers}
        self.has_sensitivities = any(key.endswith(SENSITIVITY) for key in read_header(path))
        self.entry = TextEntry(
            file=str(path),
            tokens=described.windows * described.length,
            windows=described.windows,
            length=described.length,
            sha256=checksum(path),
            description=f"statistics of {described.windows} windows of {described.length} tokens, from a file",
        )

    def load(self, model: FloatModel, statistics: ModelStatistics) -> None:
        read_statistics(self._path, statistics)
        if weights_digest(model.checkpoint, model.outline.stored.values()) != self._description.weights:
            raise other_weights(self._path, self._description, "the shapes agree, but the values differ")


class ImatrixFile(GivenStatistics):
    def __init__(self, path: Path, model: FloatModel) -> None:
        from qtool.planning.imatrix import read_imatrix  # other jobs need not import the gguf package

        self._importance = read_imatrix(path, model)
        self.layers = set(self._importance)
        tokens = int(max((each.tokens for each in self._importance.values()), default=0))
        self.entry = TextEntry(
            file=str(path), tokens=tokens, windows=0, length=0, sha256=checksum(path), description="an imatrix file"
        )

    def load(self, model: FloatModel, statistics: ModelStatistics) -> None:
        for name, (sums, tokens) in self._importance.items():
            statistics.add([name], Statistics(tokens, sums))


def given_statistics(options: QuantizeOptions, model: FloatModel) -> GivenStatistics | None:
    if options.stats:
        return StatisticsFile(options.stats, model)
    return ImatrixFile(options.imatrix, model) if options.imatrix else None
