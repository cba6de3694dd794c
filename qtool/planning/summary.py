"""A plan as the first part of a report."""

import math

from qtool.planning.plan import Plan
from qtool.report import Report, TensorEntry, TextEntry
from qtool.text import Windows


def plan_report(plan: Plan) -> Report:
    source = plan.source
    return Report(
        source=source.name,
        revision=source.revision,
        output=str(plan.options.output),
        method=plan.options.method_name,
        format=plan.layout.name,
        source_bytes=source.weight_bytes,
        output_bytes=plan.output_bytes,
        bits_per_weight=math.floor(8e4 * plan.packed_bytes / plan.packed_weights) / 1e4,
        expected_peak_memory_bytes=plan.memory.peak_bytes,
        max_kl=plan.max_kl,
        seed=plan.options.seed,
        loading_code=plan.layout.loading_code.format(str(plan.options.output)),
        notes=list(dict.fromkeys([*plan.scheme_notes, *plan.notes])),
        recipe=plan.recipe.model_dump(),
        calibration_text=_text_entry(plan.calibration or plan.survey),
        evaluation_text=_text_entry(plan.evaluation),
        left_out=source.left_out,
        tensors=_tensor_entries(plan),
    )


def _text_entry(windows: Windows | None) -> TextEntry | None:
    if windows is None:
        return None
    count, length = windows.ids.shape
    file = str(windows.file) if windows.file else None
    return TextEntry(file=file, tokens=windows.tokens, windows=count, length=length, sha256=windows.digest)


def _tensor_entries(plan: Plan) -> list[TensorEntry]:
    outline, specs = plan.outline, plan.source.checkpoint.specs
    reasons = dict.fromkeys(specs, "the model does not load it; copied as it is")
    for name in outline.stored.values():
        reasons[name] = "a norm or a bias" if len(specs[name].shape) < 2 else "not a linear layer's weight"
    # In reverse, so that a tied table keeps the embedding's reason and not the head's.
    reasons |= {outline.stored[outline.layers[name].weight_key]: why for name, why in reversed(plan.reasons.items())}
    reasons |= {name: f"tied to {leader}, and stored once" for name, leader in outline.duplicates.items()}
    entries = []
    for name in dict.fromkeys([*outline.stored.values(), *specs]):
        layer = plan.packed_layers.get(name)
        scheme, reason = (None, reasons[name]) if layer is None else (str(plan.formats[layer]), None)
        entries.append(
            TensorEntry(name=name, shape=list(specs[name].shape), quantized=bool(scheme), scheme=scheme, reason=reason)
        )
    return entries
