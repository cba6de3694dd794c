"""Opens the float model that a finished folder is measured against."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from qtool.common.errors import InputError
from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.float_cache import FloatCache
from qtool.evaluation.suite import EvalSuite
from qtool.jobs.private_record import located_report
from qtool.model.adapters.adapted import open_model
from qtool.model.streaming.streamable import streamable
from qtool.model.structure.architecture import loader_name
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton, float_skeleton
from qtool.outputs.gguf.foreign import open_foreign_gguf
from qtool.outputs.gguf.reading import GgufCheckpoint
from qtool.outputs.gguf.template.matching import check_nothing_is_left_out
from qtool.outputs.written import Written
from qtool.schema.report import PRIVATE, Report
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.disk import checksum
from qtool.storage.model_config import ModelConfig
from qtool.storage.source import Source

OTHER_LAYERS = "The float model has other layers than the quantized one. Give the one that it was made from."


class FloatName(NamedTuple):
    """The source, adapter and revisions that identify a float model."""

    source: str
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None

    @classmethod
    def of(cls, report: Report) -> "FloatName":
        return cls(report.source, report.revision, report.adapter, report.adapter_revision)

    @classmethod
    def given(cls, source: str, adapter: str | None, reports: Iterable[Report]) -> "FloatName":
        """Names the float model that the user gave, at the revisions that a report on the same model pins."""
        recorded = (cls.of(report) for report in reports if (report.source, report.adapter) == (source, adapter))
        return next(recorded, cls(source, adapter=adapter))

    def open(self, *, trusted: bool) -> Source:
        if PRIVATE in (self.source, self.adapter):
            flags = "--against and --adapter" if self.adapter else "--against"
            raise InputError(f"The float model is private to the machine that made the folder. Give it with {flags}.")
        return open_model(
            self.source, self.revision, adapter=self.adapter, adapter_revision=self.adapter_revision, trusted=trusted
        )

    def fetched(self, *, trusted: bool) -> Source:
        source = self.open(trusted=trusted)
        source.fetch_weights()
        return source


@dataclass(frozen=True)
class Reference:
    skeleton: Skeleton
    checkpoint: Checkpoint
    source: Source

    @classmethod
    def of(cls, source: Source, written: Written[Skeleton], *, trusted: bool) -> "Reference":
        as_causal = loader_name(written.outline.model) == "AutoModelForCausalLM"
        stored = source.checkpoint
        skeleton, checkpoint = float_skeleton(stored, compare_ties=True, trusted=trusted, as_causal=as_causal)
        held = written.outline.shapes if written.layout.leaves_out_parts else skeleton.shapes
        if {key: skeleton.shapes.get(key) for key in held} != written.outline.shapes:
            raise InputError(OTHER_LAYERS)
        return cls(skeleton, checkpoint, source)

    @property
    def weights(self) -> Weights:
        return self.skeleton.weights_in(self.checkpoint)

    def unexplained(self, written: Written[Skeleton]) -> list[str]:
        """Lists the tensors that a quantizer added, and whose effect an evaluation here would miss."""
        known = {*written.outline.stored.values(), *self.checkpoint.specs, *self.checkpoint.stored_specs}
        return [name for name in written.float_names if name not in known]

    @classmethod
    def alone(cls, source: Source, *, trusted: bool) -> "Reference":
        """Opens the float model by its own config, for a quantized file that names no transformers class."""
        return cls(*float_skeleton(source.checkpoint, compare_ties=True, trusted=trusted), source)

    def gguf_file(self, path: Path) -> Written:
        """Opens anyone's GGUF of this model. One that qtool made from a template is read by its folder's config."""
        if (report := report_of_file(path)) and "template" in ModelConfig.read(path.parent).quantization:
            digest = checksum(path)
            own = (each.name for each in report.variants if digest in map(report.files.get, each.files))
            written = Written.open(path.parent, trusted=self.skeleton.trusted, variant=next(own, None))
            assert isinstance(written.checkpoint, GgufCheckpoint)
            check_nothing_is_left_out(written.checkpoint, written.outline)
            if any(self.skeleton.shapes.get(key) != shape for key, shape in written.outline.shapes.items()):
                raise InputError(OTHER_LAYERS)
            return written
        return open_foreign_gguf(path, self.skeleton, self.weights, self.checkpoint.folder)

    def evaluator(self, suite: EvalSuite, device: torch.device) -> Evaluator:
        skeleton = streamable(self.skeleton, self.weights, suite.inputs.probe, device)
        cache = FloatCache.of(self.source, device)
        return Evaluator(skeleton, self.weights, self.checkpoint.folder, suite, device, cache)


def was_calibrated(report: Report | None) -> bool | None:
    return report.recipe["rounding"] != "nearest" if report else None


def is_gguf_file(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def report_of_file(path: Path) -> Report | None:
    """Returns the qtool report beside a file, if it has the file's checksum."""
    with suppress(InputError):
        report = located_report(path.parent)
        return report if checksum(path) in report.files.values() else None
    return None
