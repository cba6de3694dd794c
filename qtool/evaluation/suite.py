"""Plans an evaluation: its data and its checks, gathered and validated before any weight is read."""

from dataclasses import dataclass
from pathlib import Path

import torch

from qtool.common.devices import device_bytes, machine_bytes
from qtool.common.errors import InputError, MachineError
from qtool.evaluation.catalog import CHECKS
from qtool.evaluation.check import CheckContext, EvalCheck, WholeModelCost
from qtool.evaluation.evaluate import scoring_bytes
from qtool.evaluation.teacher_forcing import Script
from qtool.inputs.batches import Inputs
from qtool.model.pooling import SentencePooling, is_embedder
from qtool.model.streaming.whole import whole_bytes, whole_dtype
from qtool.model.structure.sizes import Sizes
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed, load_tokenizer
from qtool.schema.options import EvaluationOptions


@dataclass(frozen=True)
class EvalSuite:
    """The data and the checks that an evaluation runs on the float model and on the quantized ones."""

    context: CheckContext
    checks: dict[str, EvalCheck]

    @property
    def inputs(self) -> Inputs:
        return self.context.inputs

    @property
    def scripts(self) -> list[Script]:
        return [script for check in self.checks.values() for script in check.scripts]

    @property
    def generates(self) -> bool:
        return any(check.generates for check in self.checks.values())

    @property
    def notes(self) -> list[str]:
        return [note for check in self.checks.values() for note in check.notes]


def plan_suite(
    folder: Path,
    skeleton: Skeleton,
    inputs: Inputs,
    options: EvaluationOptions,
    device: torch.device,
    packed_bytes: int,
    *,
    unasked: bool = True,
    long_context: int | None = None,
) -> EvalSuite:
    """Sets up every check. With `unasked`, a language model replies to built-in prompts if the user gives none."""
    asked = "--tasks" if options.tasks else "--prompts" if options.prompts else None
    chats = skeleton.continues_text and skeleton.model.can_generate() and not is_embedder(folder)
    if not chats:
        SentencePooling(folder)  # so that a fault in its files shows now
        if asked:
            kind = type(skeleton.model).__name__
            raise InputError(f"--prompts and --tasks are for language models, and this is a {kind}. Use --eval.")
    writes_text = skeleton.model.can_generate() or type(skeleton.model).__name__.endswith("ForCTC")
    answers_inputs = bool(inputs.labels) and writes_text
    tokenizer = None
    try:
        if chats or answers_inputs:
            tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
    except CannotFeed:
        if asked:
            raise
    cost = _whole_model_cost(skeleton, device, packed_bytes, needs_floats=bool(options.tasks) or answers_inputs)
    if asked and cost.nbytes > cost.available:
        free = f"{cost.available / 1e9:.1f} GB"
        raise MachineError(f"{asked} needs {cost}, and {free} is available. Drop it, or use a larger machine.")
    is_language_model = chats and tokenizer is not None
    context = CheckContext(
        folder,
        skeleton,
        inputs,
        options,
        device,
        tokenizer,
        is_language_model,
        answers_inputs,
        cost,
        unasked,
        long_context,
    )
    return EvalSuite(context, {name: check(context) for name, check in CHECKS.items()})


def _whole_model_cost(
    skeleton: Skeleton, device: torch.device, packed_bytes: int, *, needs_floats: bool
) -> WholeModelCost:
    available = (device_bytes(device) or machine_bytes()) / 2  # the rest is for activations and the KV cache
    # On a CPU, unasked replies take no more memory than the scoring does anyway, so the peak is the same at any depth.
    scoring = available if device.type == "cuda" else scoring_bytes(Sizes.of(skeleton, torch.bfloat16))
    at_no_cost = min(available, scoring)
    dtype = whole_dtype(device)
    for held in [dtype, torch.bfloat16] if device.type == "cpu" else [dtype]:
        if needs_floats or whole_bytes(skeleton, held) <= at_no_cost:
            return WholeModelCost(whole_bytes(skeleton, held), True, available, at_no_cost, held)
    outer = skeleton.holding({skeleton.stored[key] for key in skeleton.outer_keys})
    return WholeModelCost(packed_bytes + whole_bytes(outer, dtype) // 2, False, available, at_no_cost, dtype)


def check_text_only(inputs: Inputs) -> None:
    """Refuses images as evaluation data, for a model that was written without its vision tower."""
    if any("pixel_values" in batch for batch in inputs.batches):
        raise InputError("This format is graded on text only: its vision tower is float or left out. Give --eval text.")
