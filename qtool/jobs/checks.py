"""The checks behind `verify`. Each returns what it found, or raises one of the two exceptions here."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from qtool.errors import InputError, QtoolError, abridged, first_line, machine_faults
from qtool.evaluate import evaluate, weight_errors
from qtool.inputs.batches import CannotFeed, Inputs
from qtool.inputs.feeder import Feeder
from qtool.inputs.rows import is_data_set
from qtool.jobs.load import module_of
from qtool.model.architecture import loader_name, stock_load
from qtool.model.skeleton import Skeleton, float_skeleton
from qtool.model.streamable import streamable
from qtool.options import VerifyOptions
from qtool.outputs.written import Written
from qtool.progress import tracked
from qtool.report import Evaluation, Report, TextEntry
from qtool.storage.checkpoint import Checkpoint, all_finite
from qtool.storage.source import open_source

_OTHER_LAYERS = "The float model has other layers than the quantized one. Give the one that it was made from."
_SHARE, _MARGIN = 0.02, 2e-5
"""Two evaluations agree within this share, plus this margin: devices sum in different orders."""


class CheckFailed(Exception):
    pass


class CannotCheck(Exception):
    pass


@contextmanager
def as_failure() -> Iterator[None]:
    """What would be bad input to another job is a finding here."""
    try:
        yield
    except InputError as error:
        raise CheckFailed(str(error)) from error


def matches_report(written: Written, report: Report) -> str:
    planned = {entry.name: entry.scheme for entry in report.stored_tensors if entry.quantized}
    found = {name: str(number) for name, (_, number) in written.packed.items()}
    if disputed := sorted({name for name, _ in set(planned.items()) ^ set(found.items())}):
        raise CheckFailed(f"The config and the report disagree about {abridged(disputed)}.")
    return f"Index, config and {len(written.checkpoint.specs)} tensors agree."


def finite_values(written: Written) -> str:
    buffers = {name for key, name in written.outline.stored.items() if key not in written.outline.shapes}
    names = [name for name, spec in written.checkpoint.specs.items() if spec.dtype.is_floating_point]
    faulty = [n for n in tracked("Reading", names) if n not in buffers and not all_finite(written.checkpoint.read(n))]
    if faulty:
        raise CheckFailed(f"NaN or infinity in {abridged(faulty)}.")
    return "All scales and float weights are finite."


def loads(written: Written) -> str:
    folder, package = written.checkpoint.folder, written.layout.loader_package
    if sum(spec.nbytes for spec in written.checkpoint.specs.values()) > psutil.virtual_memory().available / 2:
        raise CannotCheck("A loader holds the whole model, and this machine has too little memory free for that.")
    if package and not find_spec(package):
        raise CannotCheck(f"transformers needs {package} to open this layout, and it is not installed.")
    try:
        with machine_faults(), redirect_stderr(io.StringIO()):  # compressed-tensors draws bars of its own
            if package is None or not isinstance(written.outline, Skeleton):
                module_of(written)
                return "qtool.load opens it."
            _, info = stock_load(written.outline.model, folder, output_loading_info=True)
    except Exception as error:  # whatever stops the loader is the finding
        raise CheckFailed(f"The loader fails: {first_line(error)}.") from error
    if faulty := [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]:
        raise CheckFailed(f"transformers finds no fitting weights for {abridged(sorted(faulty))}.")
    return "transformers opens it, with no weights missing."


def evaluate_again(
    written: Written, report: Report, options: VerifyOptions, device: torch.device
) -> tuple[Evaluation, bool]:
    """A new evaluation, and whether it used the report's own windows."""
    assert isinstance(written.outline, Skeleton)
    inputs = _evaluation_inputs(written.checkpoint.folder, written.outline, report.evaluation_text, options)
    with _float_source(report, options.against) as stored:
        trusted, as_causal = options.trust_remote_code, loader_name(written.outline.model) == "AutoModelForCausalLM"
        skeleton, checkpoint = float_skeleton(stored, compare_ties=True, trusted=trusted, as_causal=as_causal)
        if skeleton.shapes != written.outline.shapes:
            raise InputError(_OTHER_LAYERS)
    weights = skeleton.weights_in(checkpoint)
    evaluation = evaluate(streamable(skeleton, weights, inputs.probe, device), weights, written, inputs, device)
    return evaluation, report.evaluation_text is not None and report.evaluation_text.sha256 == inputs.digest


def _evaluation_inputs(folder: Path, skeleton: Skeleton, earlier: TextEntry | None, options: VerifyOptions) -> Inputs:
    """The report's own, unless the flags say otherwise or they are gone."""
    origin, count, column = options.eval, options.eval_samples, options.text_column
    if earlier and not origin:
        place = Path(earlier.file) if earlier.file else None
        origin = place if place and (place.exists() or is_data_set(place)) else None
        count, column = count or earlier.windows, column or earlier.column
    try:
        return Feeder(folder, skeleton, column).inputs("evaluation", origin, count, earlier.length if earlier else None)
    except CannotFeed as error:
        if options.eval:
            raise
        raise CannotCheck(f"The model was not evaluated. {error}") from error


def compare_weights_again(written: Written, report: Report, options: VerifyOptions) -> str:
    """The evaluation of a bare weights file."""
    if options.eval:
        raise InputError("The folder holds bare weights, with no model to run on text. Drop --eval.")
    with _float_source(report, options.against) as checkpoint:
        held = {name: spec.shape for name, spec in checkpoint.specs.items()}
        if any(held.get(name) != (layer.rows, layer.columns) for name, (layer, _) in written.packed.items()):
            raise InputError(_OTHER_LAYERS)
    errors = weight_errors(checkpoint, written)
    reported = {entry.name: entry.weight_error for entry in report.tensors}
    if faulty := [name for name, error in errors.items() if not _agrees(error, reported[name] or error)]:
        raise CheckFailed(f"The weight error of {abridged(faulty)} is not the report's. Is this the same source?")
    return f"The largest weight error is {max(error or 0 for error in errors.values()):.2%}."


@contextmanager
def _float_source(report: Report, against: str | None) -> Iterator[Checkpoint]:
    """A source that the user named must serve. The report's own may be gone, or have changed."""
    name = against or report.source
    try:
        source = open_source(name, report.revision if name == report.source else None)
        source.fetch_weights()
        yield source.checkpoint
    except QtoolError as error:
        if against:
            raise
        raise CannotCheck(f"The float source cannot be had; give it with --against. {error}") from error


def _agrees(found: float | None, reported: float | None) -> bool:
    return found is not None and reported is not None and abs(found - reported) <= _SHARE * reported + _MARGIN


def agreement(found: Evaluation, reported: Evaluation | None) -> str:
    if found.kl is None:
        raise CheckFailed("The quantized model's outputs hold NaN or infinity.")
    if reported is None:
        return f"KL {found.kl:.4g}. The report has no figure for these windows to compare it with."
    if not _agrees(found.kl, reported.kl):
        raise CheckFailed(f"KL is {found.kl:.4g}, but the report says {reported.kl}. Is this the same float model?")
    return f"KL {found.kl:.4g}, as in the report."


def quality(found: Evaluation | None, report: Report, max_kl: float | None) -> str:
    if not report.ok:
        raise CheckFailed(f"The folder failed its gate when it was made. {report.failure}")
    evaluation, limit = found or report.evaluation, report.max_kl if max_kl is None else max_kl
    if evaluation is None:
        if max_kl is not None:
            raise CheckFailed("--max-kl was given, but there is no evaluation to hold to it.")
        raise CannotCheck("No KL has been measured, so there is none to judge.")
    if failure := evaluation.failure(limit):
        raise CheckFailed(failure)
    return f"{'KL' if found else 'The reported KL'} {evaluation.kl:.4g} is within the limit of {limit:g}."
