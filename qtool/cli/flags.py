"""The command line's flags, with their help. `schema/options.py` checks their values."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from qtool.methods.catalog import ROUNDINGS
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.gguf.mix_names import MAIN_TYPES
from qtool.version import VERSION

_METHOD = "Method"
_DATA = "Calibration and evaluation"
_OUTPUT = "Output"
_SOURCE = "Source"
_PRINTING = "Printing"


def _methods(incomplete: str) -> list[str]:
    from qtool.schema.recipe import shipped_recipes

    return [name for name in shipped_recipes() if name.startswith(incomplete)]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qtool {VERSION}")
        raise Exit


Version = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
DeviceOrMeta = Annotated[str, Option(help="auto, cpu, cuda, cuda:N, mps, or meta to plan only.")]
Processes = Annotated[int, Option(help="Share the calibration among this many GPUs, from --device on.")]

Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub id.", rich_help_panel=_SOURCE)]
Adapter = Annotated[str | None, Option(help="A PEFT folder or hub id, to merge in.", rich_help_panel=_SOURCE)]
Against = Annotated[str | None, Option(help="The float model. Default: the report's.", rich_help_panel=_SOURCE)]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.", rich_help_panel=_SOURCE)]

Method = Annotated[
    str | None, Option(help="See `qtool recipes`. Default: yaqa.", autocompletion=_methods, rich_help_panel=_METHOD)
]
RecipeFile = Annotated[Path | None, Option(help="Your own recipe file.", rich_help_panel=_METHOD)]
GroupSize = Annotated[int | None, Option(help="Weights that share a scale.", rich_help_panel=_METHOD)]
Rounding = Annotated[str | None, Option(help=f"{', '.join(ROUNDINGS)}. GPTQ is compensated.", rich_help_panel=_METHOD)]
KvCache = Annotated[str | None, Option(help="fp8, to store scales for a server's KV cache.", rich_help_panel=_METHOD)]
Bits = Annotated[
    float | None, Option(help="Mix bit widths, to this many bits a weight at most.", rich_help_panel=_METHOD)
]
MaxSize = Annotated[str | None, Option(help="Mix bit widths to fit a file size, as 100MB.", rich_help_panel=_METHOD)]
FitSize = Annotated[
    str | None, Option(help="Mix bit widths to run in this memory, cache included, as 8GB.", rich_help_panel=_METHOD)
]
Context = Annotated[
    str | None, Option(help="Tokens to leave a cache for, as 16k. Default: 8k.", rich_help_panel=_METHOD)
]
Skip = Annotated[list[str] | None, Option(help="Leave these modules float.", rich_help_panel=_METHOD)]
TimeLimit = Annotated[
    str | None, Option(help="Stop distilling this long after the start, as 30m.", rich_help_panel=_METHOD)
]
Seed = Annotated[int, Option(help="For the method's random draws.", rich_help_panel=_METHOD)]

Output = Annotated[Path, Option("--output", "-o", help="The folder to write.", rich_help_panel=_OUTPUT)]
Layout = Annotated[str, Option(help=f"auto, {', '.join(LAYOUTS)}.", rich_help_panel=_OUTPUT)]
GgufType = Annotated[
    str | None, Option(help=f"One, or a set with commas, of {', '.join(MAIN_TYPES)}.", rich_help_panel=_OUTPUT)
]
Template = Annotated[
    Path | None,
    Option(help="A float GGUF of the same model, to write GGUF for any architecture.", rich_help_panel=_OUTPUT),
]
TensorParallel = Annotated[int, Option(help="Choose groups that split over this many GPUs.", rich_help_panel=_OUTPUT)]
ShardSize = Annotated[
    str | None, Option(help="The largest weight file. Default: 5GB, or 48GB in GGUF.", rich_help_panel=_OUTPUT)
]
Include = Annotated[
    list[str] | None, Option(help="Copy the source's files that match this glob, too.", rich_help_panel=_OUTPUT)
]
Name = Annotated[
    str | None, Option(help="What the card and a GGUF call the model. Default: its hub name.", rich_help_panel=_OUTPUT)
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of qtool.", rich_help_panel=_OUTPUT)]

Calib = Annotated[
    Path | None,
    Option(
        help="Text or chats, as a file, a folder or a hub data set; a folder of images or of audio; or self, "
        "for text that the model writes.",
        rich_help_panel=_DATA,
    ),
]
CalibColumn = Annotated[str | None, Option(help="The column of --calib to read.", rich_help_panel=_DATA)]
Samples = Annotated[int | None, Option(help="Calibration windows. Default: 64.", rich_help_panel=_DATA)]
Eval = Annotated[Path | None, Option(help="Evaluation data, in the forms of --calib.", rich_help_panel=_DATA)]
EvalSamples = Annotated[int | None, Option(help="Evaluation windows. Default: up to 32.", rich_help_panel=_DATA)]
SeqLen = Annotated[int | None, Option(help="Tokens in a window. Default: 512.", rich_help_panel=_DATA)]
TextColumn = Annotated[str | None, Option(help="The column that holds the text, in any data.", rich_help_panel=_DATA)]
Prompts = Annotated[
    Path | None, Option(help="Prompts for both models to answer, one on each line.", rich_help_panel=_DATA)
]
Tasks = Annotated[
    list[str] | None, Option(help="lm-eval tasks or task files, with commas between them.", rich_help_panel=_DATA)
]
TaskSamples = Annotated[int | None, Option(help="Of each task. Default: all.", rich_help_panel=_DATA)]
NoEval = Annotated[bool, Option("--no-eval", help="Do not evaluate.", rich_help_panel=_DATA)]
MaxKl = Annotated[
    float | None, Option(help="Exit 1 above this KL. Default: if the grade is broken.", rich_help_panel=_DATA)
]

AsJson = Annotated[bool, Option("--json", help="One JSON document instead of a summary.", rich_help_panel=_PRINTING)]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress, and only failures.", rich_help_panel=_PRINTING)]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="What each layer gets, and libraries' warnings.", rich_help_panel=_PRINTING)
]
