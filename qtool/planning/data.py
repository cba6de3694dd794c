"""The inputs that a job runs its model on."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from qtool.evaluation.exam import Exam, plan_exam
from qtool.inputs.batches import Inputs
from qtool.inputs.feeder import Feeder
from qtool.model.skeleton import Skeleton
from qtool.schema.options import QuantizeOptions

_OVERLAP_TOLERATED = 0.1


@dataclass(frozen=True)
class Data:
    calibration: Inputs | None = None
    survey: Inputs | None = None
    """The text on which a size budget measures the layers."""
    exam: Exam | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def evaluation(self) -> Inputs | None:
        return self.exam.inputs if self.exam else None


def plan_data(
    folder: Path, skeleton: Skeleton, options: QuantizeOptions, device: torch.device, *, calibrates: bool
) -> Data:
    feeder = Feeder(folder, skeleton, options.text_column)
    seen = evaluation = exam = None
    notes = []
    if calibrates or options.has_budget:
        own_feeder = Feeder(folder, skeleton, options.calib_column) if options.calib_column else feeder
        seen = own_feeder.inputs("calibration", options.calib, options.samples, options.seq_len)
    elif options.calib or options.samples:
        notes.append(f"{options.method_name} needs no data, so --calib and --samples have no effect.")
    if not options.no_eval:
        evaluation = feeder.inputs("evaluation", options.eval, options.eval_samples, options.seq_len)
        exam = plan_exam(folder, skeleton, evaluation, options, device)
    elif options.eval or options.eval_samples:
        notes.append("With --no-eval, --eval and --eval-samples have no effect.")
    notes += [note for inputs in (seen, evaluation) if inputs for note in inputs.notes]
    overlap = evaluation.share_within(seen) if seen and evaluation else 0
    if overlap > _OVERLAP_TOLERATED:
        notes.append(f"{overlap:.0%} of the evaluation data is calibration data too, which flatters the result.")
    return Data(seen if calibrates else None, seen if options.has_budget else None, exam, notes)
