"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qtool.errors import InputError, QtoolError, machine_faults
from qtool.libraries import quieten_libraries
from qtool.redaction import redacted

if TYPE_CHECKING:
    from qtool.report import Versioned

app = typer.Typer(
    help="Quantize a model one block at a time, measure what it cost, and verify the result.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

_RECIPE, _TEXT = "Method", "Calibration and evaluation"
_CALIB_HELP = "A .txt, .jsonl, .json, .csv or .parquet file; a folder of those, of images or of audio; hf:OWNER/NAME."

Device = Annotated[str, Option(help="auto, cpu, cuda[:N] or mps.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document instead of a summary.")]
EvalFile = Annotated[Path | None, Option(help="Evaluation data, in the forms of --calib.", rich_help_panel=_TEXT)]
EvalSamples = Annotated[int | None, Option(help="Evaluation windows. Default: 32.", rich_help_panel=_TEXT)]
SeqLen = Annotated[int | None, Option(help="Tokens in a window. Default: 512.", rich_help_panel=_TEXT)]
Against = Annotated[str | None, Option(help="The float model. Default: the one in the report.")]
TextColumn = Annotated[str | None, Option(help="The column that holds the text.", rich_help_panel=_TEXT)]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")]
MaxKl = Annotated[float | None, Option(help="Exit 1 above this KL. Default: the recipe's.", rich_help_panel=_TEXT)]


@app.command("plan", help="Show what `quantize` would do, from the config and the tensor headers alone.")
@app.command("quantize", help="Quantize a model, evaluate it against the float one, and write a folder.")
def quantize(
    context: typer.Context,
    source: Annotated[str, Argument(help="A hub id, a model folder, or one weights file.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")] = Path("out"),
    device: Annotated[str, Option(help="auto, cpu, cuda[:N], mps, or meta to plan only.")] = "auto",
    format: Annotated[str, Option(help="auto, compressed-tensors, awq, bitsandbytes, gguf or qtool.")] = "auto",
    gguf_type: Annotated[str | None, Option(help="Q4_K, Q4_0, Q4_1 or Q8_0. Default: the first that fits.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub id.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output of qtool.")] = False,
    shard_size: Annotated[str | None, Option(help="The largest weight file. Default: 5GB.")] = None,
    method: Annotated[str | None, Option(help="See `qtool recipes`. Default: awq.", rich_help_panel=_RECIPE)] = None,
    recipe: Annotated[Path | None, Option(help="Your own recipe file.", rich_help_panel=_RECIPE)] = None,
    group_size: Annotated[int | None, Option(help="Weights that share a scale.", rich_help_panel=_RECIPE)] = None,
    rounding: Annotated[str | None, Option(help="nearest or compensated.", rich_help_panel=_RECIPE)] = None,
    bits: Annotated[float | None, Option(help="Mix widths, to this mean at most.", rich_help_panel=_RECIPE)] = None,
    max_size: Annotated[str | None, Option(help="Mix widths within a size, as 100MB.", rich_help_panel=_RECIPE)] = None,
    skip: Annotated[list[str] | None, Option(help="Leave these modules float.", rich_help_panel=_RECIPE)] = None,
    seed: Annotated[int, Option(help="For the method's random draws.", rich_help_panel=_RECIPE)] = 0,
    calib: Annotated[Path | None, Option(help=_CALIB_HELP, rich_help_panel=_TEXT)] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 64.", rich_help_panel=_TEXT)] = None,
    seq_len: SeqLen = None,
    eval: EvalFile = None,
    eval_samples: EvalSamples = None,
    no_eval: Annotated[bool, Option("--no-eval", help="Do not evaluate.", rich_help_panel=_TEXT)] = False,
    max_kl: MaxKl = None,
    text_column: TextColumn = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    from qtool import display
    from qtool.options import QuantizeOptions
    from qtool.validation import validated

    if method and recipe:
        raise InputError("Give --method or --recipe, not both.")
    options = validated(QuantizeOptions, _flags(context, "source"), "Bad option")
    options.resolved_recipe()  # a bad recipe need not wait for torch to load
    with _working():
        from qtool.jobs.quantize import run_job

        report, _ = run_job(source, options, plan_only=context.info_name == "plan")
    _finish(report, as_json, display.show_report)


@app.command(help="Check a folder: checksums, structure, loading, and the evaluation once more.")
def verify(
    context: typer.Context,
    folder: Annotated[Path, Argument(help="An output of `qtool quantize` or, with --against, of another tool.")],
    against: Against = None,
    quick: Annotated[bool, Option("--quick", help="Leave out the evaluation.")] = False,
    device: Device = "auto",
    eval: EvalFile = None,
    eval_samples: EvalSamples = None,
    seq_len: SeqLen = None,
    max_kl: MaxKl = None,
    text_column: TextColumn = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    from qtool import display

    with _working():
        from qtool.jobs.verify import verify as verify_folder

        verdict = verify_folder(folder, **_flags(context, "folder"))
    _finish(verdict, as_json, display.show_verdict)


@app.command(help="Rank quantized folders of one model by KL and size, on the same windows.")
def compare(
    context: typer.Context,
    folders: Annotated[list[Path], Argument(help="Outputs of qtool or of other tools.")],
    against: Against = None,
    device: Device = "auto",
    eval: EvalFile = None,
    eval_samples: EvalSamples = None,
    seq_len: SeqLen = None,
    text_column: TextColumn = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    from qtool import display
    from qtool.options import CompareOptions
    from qtool.validation import validated

    options = validated(CompareOptions, _flags(context, "folders"), "Bad option")
    with _working():
        from qtool.jobs.rank import rank

        ranking = rank([folder.expanduser() for folder in folders], options)
    _finish(ranking, as_json, display.show_ranking)


@app.command(help="Run the jobs of a YAML file, each in its own process. A rerun does only what is left.")
def batch(
    file: Annotated[Path, Argument(help="With `jobs:` or `matrix:`, and `defaults:`.")],
    jobs: Annotated[int | None, Option(min=1, help="Jobs at once. Default: one on each machine.")] = None,
    ray: Annotated[str | None, Option(help="A Ray cluster's address, or local to start one.")] = None,
    as_json: AsJson = False,
) -> None:
    from qtool import display
    from qtool.batch.jobs_file import read_jobs

    listed = read_jobs(file.expanduser())
    with _working(), machine_faults():
        from qtool.batch.local import run_here
        from qtool.batch.on_ray import run_on_ray
        from qtool.batch.results import BatchResult

        outcomes = run_on_ray(listed, ray, jobs) if ray else run_here(listed, jobs or 1)
    _finish(BatchResult(ok=all(outcome.ok for outcome in outcomes), jobs=outcomes), as_json, display.show_batch)


@app.command(help="Stream a quantized model's reply to a prompt.")
def generate(
    folder: Annotated[Path, Argument(help="An output of `qtool quantize`.")],
    prompt: Annotated[str, Argument(help="Sent through the chat template, if the model has one.")],
    against: Annotated[str | None, Option(help="A float model, whose reply is shown beside it.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    from qtool import display

    with _working():
        from qtool.jobs.generate import replies

        found = replies(folder, prompt, against, max_new_tokens, device, trust_remote_code)
    if against:
        display.show_replies(dict(zip((f"quantized: {folder}", f"float: {against}"), found, strict=True)))
    else:
        display.show_reply(found[0])


@app.command(help="List the built-in recipes, or print one.")
def recipes(name: Annotated[str | None, Argument(help="The recipe to print as YAML.")] = None) -> None:
    from qtool import display
    from qtool.recipe import read_recipe, shipped_recipe, shipped_recipes

    if name:
        print(shipped_recipe(name).read_text(encoding="utf-8"), end="")
    else:
        display.show_recipes({method: read_recipe(path).description for method, path in shipped_recipes().items()})


def _flags(context: typer.Context, argument: str) -> dict[str, Any]:
    return {k: v for k, v in context.params.items() if v is not None and k not in (argument, "as_json")}


@contextmanager
def _working() -> Iterator[None]:
    """Show progress, and keep whatever a library prints out of standard output."""
    from qtool import display

    quieten_libraries()
    with redirect_stdout(sys.stderr), display.progress():
        yield


def _finish(result: "Versioned", as_json: bool, show: Any) -> None:
    if as_json:
        print(result.to_json())
    else:
        show(result)
    raise typer.Exit(0 if result.ok else 1)


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit code."""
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
        return _fail("Interrupted. The same command goes on from the last finished block.", code, arguments)
    return code


def _fail(message: str, code: int, arguments: list[str]) -> int:
    from qtool import display

    display.show_error(message)
    if "--json" in arguments:
        print(json.dumps({"ok": False, "error": redacted(message)}))
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, as for Ctrl-C
    sys.exit(run(sys.argv[1:]))
