"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import atexit
import io
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qtool.cli import flags
from qtool.cli.flags import EvaluationFlags, JsonFlag, QuantizeFlags, VerbosityFlags, with_flags
from qtool.common.errors import InputError, QtoolError, machine_faults
from qtool.common.libraries import loading_libraries, set_up_libraries
from qtool.common.redaction import redacted
from qtool.schema.measure_flags import MEASURE_FLAGS

if TYPE_CHECKING:
    from qtool.schema.report import Versioned


def _examples(*commands: str) -> str:
    return "\n\n".join(["Examples:", *(f"qtool {command}" for command in commands)])


app = typer.Typer(
    help="Quantize a model one block at a time, measure what it cost, and verify the result.",
    epilog=_examples("plan MODEL", "quantize MODEL", "verify out/"),
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
)


@app.callback()
@with_flags(VerbosityFlags)
def _before_any_command(version: flags.Version = False, **_: Any) -> None:
    """Declares the flags that may precede a command's name. They are read from typer's context."""


@app.command(
    "plan",
    help="Show what `quantize` would do, from the config and the tensor headers alone.",
    epilog=_examples("plan MODEL", "plan MODEL --format gguf --json"),
)
@app.command(
    "quantize",
    help="Quantize a model, evaluate it against the float one, and write a folder.",
    epilog=_examples(
        "quantize MODEL --calib chats.jsonl -o small",
        "quantize MODEL --gguf-type Q4_K_M,Q5_K_M,Q8_0",
        "quantize MODEL --method int4 --no-eval",
        "quantize MODEL --max-size 4GB --max-kl 0.1",
        "quantize MODEL --fit 8GB --context 16k --format gguf",
    ),
)
@with_flags(QuantizeFlags, EvaluationFlags, JsonFlag, VerbosityFlags)
def quantize(
    call: typer.Context,
    source: Annotated[str, Argument(help="A model or a PEFT adapter, as a hub id or a folder; or one weights file.")],
    **given: Any,
) -> None:
    from qtool.cli.results import show_report
    from qtool.common.validation import validated
    from qtool.schema.options import QuantizeOptions

    if given["method"] and given["recipe"]:
        raise InputError("Give --method or --recipe, not both.")
    options = validated(QuantizeOptions, _job_flags(call, "source"), "Bad option")
    options.check_every_flag_acts()  # a bad recipe need not wait for torch to load
    with _working(call):
        with loading_libraries():
            from qtool.jobs.quantize.run import run_job

        report, _ = run_job(source, options, plan_only=call.info_name == "plan")
    _finish(call, report, show_report, is_the_answer=report.run is None)


@app.command(
    help="Run the float model once, and save its statistics. `quantize --stats` then makes any size or format.",
    epilog=_examples("measure MODEL -o model.stats", "measure MODEL -o model.stats --imatrix-out imatrix.gguf"),
)
@with_flags(flags.some_flags(MEASURE_FLAGS, QuantizeFlags, EvaluationFlags), JsonFlag, VerbosityFlags)
def measure(
    call: typer.Context,
    source: Annotated[str, Argument(help="A model or a PEFT adapter, as a hub id or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The statistics file to write.")],
    imatrix_out: Annotated[Path | None, Option(help="Also write an importance matrix for llama-quantize.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files if they exist.")] = False,
    **_: Any,
) -> None:
    from qtool.cli.results import show_measured

    with _working(call):
        with loading_libraries():
            from qtool.jobs.measure import measure as measure_model

        measured = measure_model(source, **_job_flags(call, "source"))
    _finish(call, measured, show_measured)


@app.command(
    help="Check a folder: checksums, structure, loading, and the evaluation once more.",
    epilog=_examples("verify out/ --quick", "verify their-folder/ --against MODEL --max-kl 0.2"),
)
@with_flags(EvaluationFlags, JsonFlag, VerbosityFlags)
def verify(
    call: typer.Context,
    folder: Annotated[Path, Argument(help="A qtool output or, with --against, another tool's folder or .gguf file.")],
    quick: Annotated[bool, Option("--quick", help="Skip the evaluation.")] = False,
    device: flags.Device = "auto",
    against: flags.Against = None,
    max_kl: flags.MaxKl = None,
    engine: flags.Engine = None,
    **_: Any,
) -> None:
    from qtool.cli.results import show_verdict

    with _working(call):
        from qtool.jobs.verify.run import verify as verify_folder

        verdict = verify_folder(folder, **_job_flags(call, "folder"))
    _finish(call, verdict, show_verdict)


@app.command(
    help="Rank quantized folders of one model by KL and size, on the same text.",
    epilog=_examples("compare out-awq/ out-nf4/", "compare ours/ theirs/ --against MODEL --eval chats.jsonl"),
)
@with_flags(EvaluationFlags, JsonFlag, VerbosityFlags)
def compare(
    call: typer.Context,
    folders: Annotated[list[Path], Argument(help="Folders or .gguf files, written by qtool or by other tools.")],
    html: Annotated[Path, Option(help="The HTML file to write the chart to.")] = Path("qtool-compare.html"),
    device: flags.Device = "auto",
    against: flags.Against = None,
    **_: Any,
) -> None:
    from qtool.cli.results import show_ranking
    from qtool.common.validation import validated
    from qtool.schema.options import CompareOptions

    options = validated(CompareOptions, _job_flags(call, "folders", "html"), "Bad option")
    with _working(call):
        from qtool.jobs.verify.rank import rank

        ranking = rank([folder.expanduser() for folder in folders], options, html.expanduser())
    _finish(call, ranking, show_ranking, is_the_answer=True)


@app.command(
    help="Run the jobs of a YAML file, each in its own process. A rerun does only what is left.",
    epilog=_examples("batch jobs.yaml --jobs 2", "batch jobs.yaml --ray HOST:6379"),
)
@with_flags(JsonFlag, VerbosityFlags)
def batch(
    call: typer.Context,
    file: Annotated[Path, Argument(help="A YAML file with `jobs:` or `matrix:`, and `defaults:`.")],
    jobs: Annotated[int | None, Option(min=1, help="Jobs at once. Default: one on each machine.")] = None,
    ray: Annotated[str | None, Option(help="A Ray cluster's address, or local to start one.")] = None,
    **_: Any,
) -> None:
    from qtool.batch.jobs_file import read_jobs
    from qtool.cli.results import show_batch

    listed = read_jobs(file.expanduser())
    with _working(call), machine_faults():
        from qtool.batch.local import run_here
        from qtool.batch.on_ray import run_on_ray
        from qtool.batch.results import BatchResult

        outcomes = run_on_ray(listed, ray, jobs) if ray else run_here(listed, jobs or 1)
    _finish(call, BatchResult(ok=all(outcome.ok for outcome in outcomes), jobs=outcomes), show_batch)


@app.command(
    help="Stream a quantized model's reply to a prompt.",
    epilog=_examples('generate out/ "Why is the sky blue?" --against MODEL'),
)
@with_flags(VerbosityFlags)
def generate(
    call: typer.Context,
    folder: Annotated[Path, Argument(help="An output of `qtool quantize`.")],
    prompt: Annotated[str, Argument(help="Sent through the chat template, if the model has one.")],
    against: Annotated[str | None, Option(help="A float model, whose reply is shown beside it.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    device: flags.Device = "auto",
    trust_remote_code: flags.Trust = False,
    **_: Any,
) -> None:
    from qtool.cli.text import show_replies, show_reply

    with _working(call):
        from qtool.jobs.generate import replies

        found = replies(folder, prompt, against, max_new_tokens, device, trust_remote_code)
    if against:
        show_replies(dict(zip((f"quantized: {folder}", f"float: {against}"), found, strict=True)))
    else:
        show_reply(found[0])


@app.command(help="List the built-in recipes, or print one.", epilog=_examples("recipes awq > mine.yaml"))
def recipes(name: Annotated[str | None, Argument(help="The recipe to print as YAML.")] = None) -> None:
    from qtool.cli.results import show_recipes
    from qtool.schema.recipe import read_recipe, shipped_recipe, shipped_recipes

    if name:
        print(shipped_recipe(name).read_text(encoding="utf-8"), end="")
    else:
        show_recipes({method: read_recipe(path).description for method, path in shipped_recipes().items()})


def _job_flags(call: typer.Context, *others: str) -> dict[str, Any]:
    own = {*others, "as_json", "quiet", "verbose"}
    return {name: value for name, value in call.params.items() if value is not None and name not in own}


def _is_set(call: typer.Context, flag: str) -> bool:
    """True if a boolean flag was given, before the command's name or after it."""
    return bool(call.params[flag] or call.find_root().params[flag])


@contextmanager
def _working(call: typer.Context) -> Iterator[None]:
    """Shows progress on standard error, and keeps whatever a library prints out of standard output."""
    from qtool.cli.progress import showing_progress

    quiet = _is_set(call, "quiet")
    verbose = _is_set(call, "verbose")
    if quiet and verbose:
        raise InputError("Give --quiet or --verbose, not both.")
    if not verbose:
        set_up_libraries()
    with redirect_stdout(sys.stderr), showing_progress(quiet=quiet, verbose=verbose):
        yield


def _finish(call: typer.Context, result: "Versioned", show: Any, *, is_the_answer: bool = False) -> None:
    """Prints a command's result and exits. --quiet hides a success, unless the result `is_the_answer`."""
    if call.params["as_json"]:
        print(result.to_json())
    elif is_the_answer or not (result.ok and _is_set(call, "quiet")):
        show(result)
    raise typer.Exit(0 if result.ok else 1)


def run(arguments: list[str]) -> int:
    try:
        code = app(arguments or ["--help"], prog_name="qtool", standalone_mode=False) or 0
    except QtoolError as error:
        return _fail(str(error), error.exit_code, arguments)
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See --help.", InputError.exit_code, arguments)
    except Exception as error:
        _fail(f"qtool failed unexpectedly, which is a bug: {error!r}", 1, arguments)
        raise
    if code == 128 + signal.SIGINT:
        return _fail("Interrupted. The same command resumes from the last checkpoint.", code, arguments)
    return code


def _fail(message: str, code: int, arguments: list[str]) -> int:
    from qtool.cli.text import show_error

    show_error(message)
    if "--json" in arguments:
        print(json.dumps({"ok": False, "error": redacted(message)}))
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, as for Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    codes: list[int] = []
    atexit.register(_exit_at_once, codes)  # registered first, so that it runs last
    codes.append(run(sys.argv[1:]))
    sys.exit(codes[0])


def _exit_at_once(codes: list[int]) -> None:
    """Ends the process without the teardown of torch and transformers, which takes a second."""
    if codes:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])
