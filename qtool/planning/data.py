"""Plans the calibration and evaluation data of a job."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from qtool.common.errors import InputError
from qtool.evaluation.suite import EvalSuite, plan_suite
from qtool.inputs.batches import Inputs
from qtool.inputs.feeder import Feeder
from qtool.inputs.text import DEFAULT_WINDOWS
from qtool.model.pooling import is_embedder
from qtool.model.structure.skeleton import Skeleton
from qtool.planning.given_statistics import GivenStatistics
from qtool.schema.options import OWN_TEXT, QuantizeOptions
from qtool.schema.recipe import Recipe

_OVERLAP_TOLERATED = 0.1
_FIRST_LOOK_WINDOWS = 8


@dataclass(frozen=True)
class Data:
    calibration: Inputs | None = None
    sensitivity_data: Inputs | None = None
    """The text on which a size budget measures the layers."""
    suite: EvalSuite | None = None
    notes: list[str] = field(default_factory=list)
    own_windows: int = 0
    """The number of last windows that the model has yet to generate. Until then, the first stands in for them."""
    first_look: Inputs | None = None
    """A small part of the evaluation data. The evaluation stops there if that settles the grade."""
    statistics: GivenStatistics | None = None

    @property
    def is_calibrated(self) -> bool:
        """True if there is calibration data, or a file of statistics in its place."""
        return bool(self.calibration or self.statistics)

    @property
    def measured(self) -> Inputs | None:
        """The data that the float model is measured on, for calibration or for a size budget."""
        return self.calibration or self.sensitivity_data

    @property
    def evaluation(self) -> Inputs | None:
        return self.suite.inputs if self.suite else None


def plan_data(
    folder: Path,
    skeleton: Skeleton,
    options: QuantizeOptions,
    device: torch.device,
    *,
    calibrates: bool,
    recipe: Recipe,
    packed_bytes: int,
    statistics: GivenStatistics | None,
    long_context: int | None,
) -> Data:
    feeder = Feeder(folder, skeleton, options.text_column)
    seen = None
    evaluation = None
    suite = None
    first_look = None
    notes = []
    own_windows = 0
    measures_layers = options.has_budget and not (statistics and statistics.has_sensitivities)
    if options.calibrates_on_own_text and (calibrates or measures_layers):
        if not skeleton.continues_text:
            raise InputError(f"--calib self is for language models, and this is a {type(skeleton.model).__name__}.")
        first = feeder.inputs("calibration", None, 1, options.seq_len)
        own_windows = math.ceil((options.samples or DEFAULT_WINDOWS["calibration"]) * (1 + recipe.own_text))
        seen = replace(first.with_ids(first.ids.expand(own_windows, -1)), origin=OWN_TEXT, decode=None, notes=[])
        description = f"{own_windows} windows of {seen.length} tokens that the model writes itself"
        seen = replace(seen, description=description, tokens=seen.ids.numel())
    elif calibrates or measures_layers:
        own_feeder = Feeder(folder, skeleton, options.calib_column) if options.calib_column else feeder
        seen = own_feeder.inputs("calibration", options.calib, options.samples, options.seq_len)
        seen = feeder.with_general_text(seen, recipe.general_text)
        if recipe.own_text and skeleton.continues_text:
            own_windows = math.ceil(recipe.own_text * (len(seen.ids) - seen.general_windows))
            seen = seen.with_ids(torch.cat([seen.ids, seen.ids[:1].expand(own_windows, -1)]))
            seen = replace(seen, description=f"{seen.description}, and {own_windows} that the model writes itself")
    elif statistics and (options.calib or options.samples):
        raise InputError("The given statistics take the place of calibration data. Drop --calib and --samples.")
    elif options.calib or options.samples:
        notes.append(f"{options.method_name} needs no data, so --calib and --samples have no effect.")
    if not options.no_eval:
        evaluation = feeder.inputs("evaluation", options.eval, options.eval_samples, options.seq_len)
        suite = plan_suite(folder, skeleton, evaluation, options, device, packed_bytes, long_context=long_context)
        is_text = skeleton.continues_text and not (evaluation.labels or is_embedder(folder))
        if is_text and options.eval_samples is None and evaluation.count > 2 * _FIRST_LOOK_WINDOWS:
            first_look = feeder.inputs("evaluation", options.eval, _FIRST_LOOK_WINDOWS, options.seq_len)
    elif options.eval or options.eval_samples:
        notes.append("With --no-eval, --eval and --eval-samples have no effect.")
    notes += [note for inputs in (seen, evaluation) if inputs for note in inputs.notes]
    notes += suite.notes if suite else []
    overlap = evaluation.share_within(seen) if seen and evaluation else 0
    if overlap > _OVERLAP_TOLERATED:
        notes.append(f"{overlap:.0%} of the evaluation data is calibration data too, which flatters the result.")
    calibration = seen if calibrates else None
    return Data(calibration, seen if measures_layers else None, suite, notes, own_windows, first_look, statistics)
