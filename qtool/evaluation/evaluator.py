"""Runs a float model and quantized ones through an evaluation's checks, and grades each quantized one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from qtool.common.devices import return_freed_memory
from qtool.evaluation.check import Outputs
from qtool.evaluation.checks.replies import Replies, with_float_replies
from qtool.evaluation.evaluate import evaluate, streamed_like
from qtool.evaluation.grade import graded
from qtool.evaluation.packed_model import packed_model
from qtool.evaluation.suite import EvalSuite, check_text_only
from qtool.evaluation.teacher_forcing import teacher_forced
from qtool.inputs.batches import Inputs
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.whole import model_for_generating, whole_dtype, whole_model
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.written import Written
from qtool.schema.report import Evaluation


@dataclass(frozen=True)
class Evaluator:
    """Compares quantized models with one float model, which runs only once. It holds one whole model at a time."""

    skeleton: Skeleton
    weights: Weights
    folder: Path
    suite: EvalSuite
    device: torch.device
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
        runnable = self.skeleton.runnable(self.device, torch.float32)
        found = evaluate(runnable, self.weights, models, inputs, self.folder, self.new_store)
        return [self._graded(*pair, inputs, calibrated) for pair in zip(models, found, strict=True)]

    def _graded(
        self, written: Written[Skeleton], found: Evaluation, inputs: Inputs, calibrated: bool | None
    ) -> Evaluation:
        if found.kl is not None:
            if id(written) not in self._scored:
                self._scored[id(written)] = written, self._results(written, found)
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

    def _results(self, written: Written[Skeleton], found: Evaluation) -> dict[str, Any]:
        """Runs every check on a quantized model, and returns the keys that they add to its evaluation."""
        expected = self._float_outputs
        twin = streamed_like(written, self.skeleton)
        predictions = teacher_forced(twin, written.weights, self.suite.scripts, self.device, self.new_store)
        results: dict[str, Any] = {}
        with self._whole_quantized_model(written, twin) as model:
            outputs = self._by_check(predictions, model)
            for name, check in self.suite.checks.items():
                results |= check.score(expected[name], outputs[name])
                if model is not None:
                    check.illustrate(found.model_copy(update=results), model)
        return results

    @cached_property
    def _float_outputs(self) -> dict[str, Outputs]:
        predictions = teacher_forced(self.skeleton, self.weights, self.suite.scripts, self.device, self.new_store)
        with self._whole_model(self.skeleton, self.weights, self.folder) as model:
            return self._by_check(predictions, model)

    @property
    def _float_replies(self) -> Replies:
        return self._float_outputs["replies"].generated or Replies()

    def _by_check(self, predictions: list[Any], model: Any) -> dict[str, Outputs]:
        remaining = iter(predictions)
        return {
            name: Outputs(list(islice(remaining, len(each.scripts))), each.generate(model) if each.generates else None)
            for name, each in self.suite.checks.items()
        }

    def _whole_model(self, skeleton: Skeleton, weights: Weights, folder: Path) -> AbstractContextManager[Any]:
        if not self.suite.generates:
            return nullcontext()
        facts = skeleton, weights, folder, self.device, whole_dtype(self.device)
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
