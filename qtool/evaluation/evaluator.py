"""Runs a float model and quantized ones through an evaluation's checks, and grades each quantized one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from qtool.common.devices import return_freed_memory
from qtool.evaluation.check import EvalCheck, Outputs
from qtool.evaluation.checks.divergence import KL
from qtool.evaluation.checks.replies import Replies, with_float_replies
from qtool.evaluation.evaluate import ModelFigures, Workload, evaluate, streamed_like
from qtool.evaluation.float_cache import FloatCache
from qtool.evaluation.grade import graded
from qtool.evaluation.packed_model import packed_model
from qtool.evaluation.products import product_dtype
from qtool.evaluation.suite import EvalSuite, check_text_only
from qtool.evaluation.teacher_forcing import Prediction, ScriptBatches
from qtool.inputs.batches import Inputs
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.whole import model_for_generating, whole_dtype, whole_model
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.schema.report import Evaluation
from qtool.storage.disk import checksum

_DECODING_FILES = ("generation_config.json", "*token*", "vocab*", "merges*", "*.model")


@dataclass(frozen=True)
class Evaluator:
    """Compares quantized models with one float model, which runs only once. It holds one whole model at a time."""

    skeleton: Skeleton
    weights: Weights
    folder: Path
    suite: EvalSuite
    device: torch.device
    cache: FloatCache
    new_store: Callable[[], ActivationStore] = ActivationStore
    _scored: dict[int, tuple[Written[Skeleton], dict[str, Any]]] = field(default_factory=dict)
    """Caches the checks' results by each model's `id`. Holding the model keeps that id from being reused."""

    def judge(
        self, models: Sequence[Written[Skeleton]], *, calibrated: bool | None, inputs: Inputs | None = None
    ) -> list[Evaluation]:
        """Evaluates and grades each model, on `inputs` if they are given, and otherwise on the suite's data."""
        if any(written.outline.lacks_its_towers for written in models):
            check_text_only(self.suite.inputs)
        inputs = inputs or with_float_replies(self.suite.context, self._float_replies)
        dtype = product_dtype(models, self.device)
        found = self._measured(models, inputs, dtype)
        # Few bits may lose next to nothing, as after quantization-aware training, and bf16's noise would then show.
        if dtype != torch.float32 and any((each.evaluation.kl or 0) < KL.lossless for each in found):
            found = self._measured(models, inputs, torch.float32)
        return [self._graded(*pair, inputs, calibrated) for pair in zip(models, found, strict=True)]

    def _measured(self, models: Sequence[Written[Skeleton]], inputs: Inputs, dtype: torch.dtype) -> list[ModelFigures]:
        are_scored = all(id(written) in self._scored for written in models)
        work = Workload(inputs, ScriptBatches([] if are_scored else self.suite.scripts), dtype)
        runnable = self.skeleton.runnable(self.device, torch.float32)
        return evaluate(runnable, self.weights, models, work, self.folder, self.new_store, self._model_cache)

    def _graded(
        self, written: Written[Skeleton], measured: ModelFigures, inputs: Inputs, calibrated: bool | None
    ) -> Evaluation:
        found = measured.evaluation
        if found.kl is not None:
            if id(written) not in self._scored:
                self._scored[id(written)] = written, self._results(written, measured)
            found = found.model_copy(update=self._scored[id(written)][1])
        done = {what: is_done for each in self.suite.checks.values() for what, is_done in each.coverage(found).items()}
        found.checked = [what for what in done if done[what]]
        found.not_checked = [what for what in done if not done[what]]

        lacking = None if written.outline.lacks_its_towers else inputs.lacking
        answers = self._float_replies.to_inputs
        if answers and not any(reply.text for reply in answers):
            lacking = "inputs to which the float model has an answer, such as speech,"
        elif inputs.labels and not answers and "decoder_input_ids" in inputs.batches[0]:
            lacking = "the same inputs, where the model can generate,"  # its decoder has read unrelated text
        is_noise = lacking is not None and not self.skeleton.continues_text
        return graded(found, lacking, is_noise=is_noise, calibrated=calibrated)

    def _results(self, written: Written[Skeleton], measured: ModelFigures) -> dict[str, Any]:
        """Runs every check on a quantized model, and returns the keys that they add to its evaluation."""
        expected = self._by_check(measured.float_predictions, self._float_generated)
        results: dict[str, Any] = {}
        with self._whole_quantized_model(written, streamed_like(written, self.skeleton)) as model:
            generated = {name: check.generate(model) for name, check in self._generating.items()}
            outputs = self._by_check(measured.predictions, generated, measured.divergences)
            for name, check in self.suite.checks.items():
                results |= check.score(expected[name], outputs[name])
                if model is not None:
                    check.illustrate(measured.evaluation.model_copy(update=results), model)
        return results

    @property
    def _generating(self) -> dict[str, EvalCheck]:
        return {name: check for name, check in self.suite.checks.items() if check.generates}

    @property
    def _model_cache(self) -> FloatCache:
        """The cache of this float model. One source can be loaded as several classes, or split in several ways."""
        return self.cache.narrowed(type(self.skeleton.model).__name__, self.skeleton.blocks)

    @cached_property
    def _float_generated(self) -> dict[str, Any]:
        """What each check generates with the float model, which is loaded only if the cache lacks some of it."""
        checks = self._generating
        entries = {name: self._generation_cache(name) for name, check in checks.items() if check.generated_type}
        cached = {name: text for name, entry in entries.items() if (text := entry.get())}
        found = {name: TypeAdapter(checks[name].generated_type).validate_json(text) for name, text in cached.items()}
        if missing := [name for name in checks if name not in found]:
            with self._whole_model(self.skeleton, self.weights, self.folder) as model:
                found |= {name: checks[name].generate(model) for name in missing}
        for name in entries.keys() - cached:
            if not getattr(found[name], "failure", None):  # it may be the machine's fault
                entries[name].put(TypeAdapter(checks[name].generated_type).dump_json(found[name]).decode())
        return found

    def _generation_cache(self, name: str) -> FloatCache:
        context = self.suite.context
        folders = self.folder, context.folder
        found = (file for folder in folders for pattern in _DECODING_FILES for file in folder.glob(pattern))
        files = sorted({(file.name, checksum(file)) for file in set(found) if file.is_file()})
        identity = self.suite.checks[name].generation_identity
        return self._model_cache.narrowed(name, identity, files, str(context.whole_model.dtype))

    @property
    def _float_replies(self) -> Replies:
        return self._float_generated.get("replies") or Replies()

    def _by_check(
        self, predictions: list[list[Prediction]], generated: dict[str, Any], divergences: Sequence[list[float]] = ()
    ) -> dict[str, Outputs]:
        outputs = {}
        start = 0
        for name, check in self.suite.checks.items():
            own = slice(start, start + len(check.scripts))
            outputs[name] = Outputs(predictions[own], generated.get(name), divergences[own])
            start = own.stop
        return outputs

    def _whole_model(self, skeleton: Skeleton, weights: Weights, folder: Path) -> AbstractContextManager[Any]:
        if not self.suite.generates:
            return nullcontext()
        facts = skeleton, weights, folder, self.device, self.suite.context.whole_model.dtype
        holds_floats = self.suite.context.whole_model.holds_floats
        return nullcontext(whole_model(*facts)) if holds_floats else model_for_generating(*facts)

    def _whole_quantized_model(self, written: Written[Skeleton], twin: Skeleton) -> AbstractContextManager[Any]:
        holds_floats = self.suite.context.whole_model.holds_floats
        if holds_floats or not (self.suite.generates and written.layout.can_stay_packed):
            return self._whole_model(twin, written.weights, written.checkpoint.folder)
        return_freed_memory()
        # On a CPU it keeps its own dtype, as under `qtool.load`: the integer kernels need bf16.
        dtype = None if self.device.type == "cpu" else whole_dtype(self.device)
        return nullcontext(packed_model(written, dtype).eval().to(self.device))
