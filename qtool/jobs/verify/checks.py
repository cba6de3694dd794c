"""The checks of `qtool verify`. Each returns what it found, or raises `CheckFailed` or `CannotCheck`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from qtool.common.errors import InputError, abridged, first_line
from qtool.common.progress import tracked
from qtool.evaluation.diagnosis import suspect_layers
from qtool.evaluation.evaluate import weight_errors
from qtool.evaluation.grade import gate_failure
from qtool.inputs.batches import Inputs
from qtool.inputs.feeder import Feeder
from qtool.inputs.rows import is_data_set
from qtool.jobs.load import module_of
from qtool.jobs.verify.reference import OTHER_LAYERS, Reference
from qtool.model.structure.architecture import stock_load
from qtool.model.structure.skeleton import Skeleton
from qtool.model.text_interface import text_interface
from qtool.model.tokenizer import CannotFeed
from qtool.outputs.gguf.agreement.settings import check_settings
from qtool.outputs.gguf.agreement.tokenizer import TokenizerCheck
from qtool.outputs.gguf.reading import GgufCheckpoint, GgufModel
from qtool.outputs.written import Written
from qtool.schema.options import VerifyOptions
from qtool.schema.report import Evaluation, Report, TextEntry
from qtool.storage.checkpoint import Checkpoint, all_finite, is_a_mask

_SHARE = 0.02
_MARGIN = 2e-5
"""Two evaluations agree within this absolute margin plus a relative one, since devices sum in different orders."""


class CheckFailed(Exception):
    """Raised when a check of `qtool verify` finds a fault."""


class CannotCheck(Exception):
    """Raised when a check of `qtool verify` has to be skipped."""


@contextmanager
def as_failure() -> Iterator[None]:
    """Turns an `InputError` into a failed check."""
    try:
        yield
    except InputError as error:
        raise CheckFailed(str(error)) from error


def matches_report(written: Written, report: Report) -> None:
    planned = {entry.name: entry.scheme for entry in report.stored_tensors if entry.quantized}
    found = {name: str(format) for name, (_, format) in written.packed.items()}
    disputed = sorted({name for name, _ in set(planned.items()) ^ set(found.items())})
    claims = {
        "the layout": report.format == written.layout.name,
        "the size of the weights": report.output_bytes == written.weight_bytes,
        "whether a run made it": report.run is not None,
    }
    if disputed := disputed + [claim for claim, holds in claims.items() if not holds]:
        raise CheckFailed(f"The folder and the report disagree about {abridged(disputed)}.")


def finite_values(written: Written) -> str:
    buffers = {name for key, name in written.outline.stored.items() if key not in written.outline.shapes}
    names = [n for n, spec in written.checkpoint.specs.items() if spec.dtype.is_floating_point and not is_a_mask(n)]
    faulty = [n for n in tracked("Reading", names) if n not in buffers and not all_finite(written.checkpoint.read(n))]
    if written.layout.hides_scales and written.layout.can_stay_packed:
        grids = ((name, written.read_packed(name).parts.values()) for name in tracked("Reading", list(written.packed)))
        faulty += [name for name, parts in grids if not all(map(all_finite, parts))]
    if isinstance(written.checkpoint, GgufCheckpoint):
        others = written.checkpoint.other_tensors()
        faulty += [name for file, name in tracked("Reading", others) if not all_finite(file.whole_tensor(name))]
    if faulty:
        raise CheckFailed(f"NaN or infinity in {abridged(faulty)}.")
    return "All scales and float weights are finite."


def loads(written: Written) -> str:
    folder = written.checkpoint.folder
    package = written.layout.loader_package
    formats = {layer.name: format for layer, format in written.packed.values()}
    if package and "transformers" not in written.layout.runs_on(written.outline, formats):
        if written.layout.is_for_servers:
            raise CannotCheck("The folder is for vLLM alone, and transformers would get it wrong.")
        package = None
    needed = written.layout.loaded_bytes(written.outline, written.weight_bytes)
    if needed > psutil.virtual_memory().available / 2:
        raise CannotCheck("A loader holds the whole model, and this machine has too little memory free for that.")
    if package and not find_spec(package):
        raise CannotCheck(f"transformers needs {package} to open this layout, and it is not installed.")
    try:
        with redirect_stderr(io.StringIO()):  # compressed-tensors draws bars of its own
            if package is None:
                module_of(written)
                return "qtool.load opens it."
            model = written.outline.model
            extra = written.layout.loader_options(written.outline, written.checkpoint)
            _, info = stock_load(model, folder, output_loading_info=True, ignore_mismatched_sizes=True, **extra)
    except Exception as error:  # whatever stops the loader is the finding
        if known_fault := written.layout.installed_loader_fault(written.outline, formats):
            raise CannotCheck(f"The loader fails: {first_line(error)}. {known_fault}") from error
        raise CheckFailed(f"The loader fails: {first_line(error)}.") from error
    if faulty := [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]:
        raise CheckFailed(f"transformers finds no fitting weights for {abridged(sorted(faulty))}.")
    return "transformers opens it, with no weights missing."


def evaluation_inputs(folder: Path, reference: Reference, earlier: TextEntry | None, options: VerifyOptions) -> Inputs:
    """Returns the report's evaluation data, unless flags override it or it is gone. `folder` has the tokenizer."""
    origin = options.eval
    count = options.eval_samples
    column = options.text_column
    length = options.seq_len
    if earlier and not origin:
        place = Path(earlier.file) if earlier.file else None
        origin = place if place and (place.exists() or is_data_set(place)) else None
        count = count or earlier.windows
        column = column or earlier.column
    length = length or (earlier.length if earlier else None)
    return Feeder(folder, reference.skeleton, column).inputs("evaluation", origin, count, length)


def sound_layers(reference: Reference, written: Written) -> str:
    if suspects := suspect_layers(reference.weights, written):
        named = abridged((f"{name} ({excess:.1f} times)" for name, excess in suspects.items()), 6)
        raise CheckFailed(f"Far more weight error than rounding explains, and than other layers have: {named}.")
    return f"None of {len(written.packed)} layers has much more weight error than the rest."


def same_matrices(checkpoint: Checkpoint, written: Written) -> None:
    held = {name: spec.shape for name, spec in checkpoint.specs.items()}
    if any(held.get(name) != (layer.rows, layer.columns) for name, (layer, _) in written.packed.items()):
        raise InputError(OTHER_LAYERS)


def compare_weights_again(checkpoint: Checkpoint, written: Written, report: Report) -> str:
    """Evaluates a bare weights file, by checking each tensor's weight error against the report's."""
    errors = weight_errors(checkpoint, written)
    reported = {entry.name: entry.weight_error for entry in report.tensors}
    if faulty := [name for name, error in errors.items() if not _agrees(error, reported[name] or error)]:
        raise CheckFailed(f"The weight error of {abridged(faulty)} is not the report's. Is this the same source?")
    return f"The largest weight error is {max(error or 0 for error in errors.values()):.2%}."


def _agrees(found: float | None, reported: float | None) -> bool:
    return found is not None and reported is not None and abs(found - reported) <= _SHARE * reported + _MARGIN


def agreement(found: Evaluation, reported: Evaluation | None) -> str:
    if found.kl is None:
        raise CheckFailed("The quantized model's outputs hold NaN or infinity.")
    if reported is None:
        return f"KL {found.kl:.4g}. No report has a figure for these windows to compare it with."
    if not _agrees(found.kl, reported.kl):
        raise CheckFailed(f"KL is {found.kl:.4g}, but the report says {reported.kl}. Is this the same float model?")
    return f"KL {found.kl:.4g}, as in the report."


def quality(found: Evaluation | None, report: Report | None, max_kl: float | None) -> str:
    """Applies the quality gate that the folder recorded, or the user's `max_kl` if one is given."""
    if report and not report.ok:
        way_out = "To judge it by another limit, run its `qtool quantize` command with --max-kl."
        raise CheckFailed(f"The folder failed its gate when it was made. {report.failure} {way_out}")
    evaluation = found or (report.evaluation if report else None)
    if evaluation is None:
        if max_kl is not None:
            raise CheckFailed("--max-kl was given, but there is no evaluation to apply it to.")
        raise CannotCheck("No KL has been measured, so there is none to judge.")
    limit = report.max_kl if max_kl is None and report and report.gate == "max_kl" else max_kl
    if failure := gate_failure(evaluation, limit):
        raise CheckFailed(failure)
    if limit is None:
        return f"{'Its' if found else 'The reported'} grade is {evaluation.grade}."
    return f"{'KL' if found else 'The reported KL'} {evaluation.kl:.4g} is within the limit of {limit:g}."


def text_handling(written: Written[Skeleton], source: Path | None, *, trusted: bool) -> str | None:
    """Checks the tokenizer, against the float model's `source` if given. Returns None if the model takes no text."""
    config = written.outline.model.config
    folder = written.checkpoint.folder
    expected = None
    with suppress(CannotFeed):
        expected = text_interface(source, config, trusted=trusted) if source else None
    if not any(file.name.startswith(("tokenizer", "vocab")) for file in folder.iterdir()):
        if expected:
            raise CannotCheck("The folder has no tokenizer. Copy the float model's into it, for a loader to use.")
        return None
    with as_failure():
        found = text_interface(folder, config, trusted=trusted)
    if expected is None:
        return "The tokenizer loads, and encodes a probe text."
    if different := [part for part in expected if found[part] != expected[part]]:
        raise CheckFailed(f"The folder and the float model differ in {'; '.join(different)}.")
    return "The vocabulary, a probe text's ids, the chat template and the stop tokens are the float model's."


def same_settings(file: GgufModel, skeleton: Skeleton, folder: Path) -> str:
    """Checks a GGUF file's hyperparameters against the float model's `skeleton`, whose config is in `folder`."""
    with as_failure():
        check_settings(file, skeleton, folder)
    return "Its sizes, RoPE settings and multipliers are the float model's."


def same_tokens(file: GgufModel, skeleton: Skeleton, folder: Path, report: Report | None = None) -> str:
    try:
        check = TokenizerCheck(file, skeleton, folder)
    except CannotFeed as error:
        raise CannotCheck(str(error)) from error
    with as_failure():
        faults = check.faults()
    if faults and faults == check.stop_faults() and report and report.run and report.run.versions["qtool"] == "0.2.0":
        return f"Its vocabulary is the float model's. As qtool 0.2 wrote only one stop token, {faults[0]}."
    if faults:
        raise CheckFailed(f"The file's tokenizer is not the float model's: {abridged(faults)}.")
    return "Its vocabulary, special tokens and chat template are the float model's."
