"""Prints the table of families against formats in docs/support.md. Each cell is a run of a tiny random model.

    LLAMA_CPP_SOURCE=FOLDER VLLM_PYTHON=PYTHON python tests/support/formats_table.py [MODEL_TYPE...]

It needs llama.cpp on the PATH, its source for the converter, mlx-lm, and the environment of `tests/consumers/run`.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import laptop_models
import mlx.core as mx
import mlx_lm
import template_models
import torch
import transformers
import vision_models
from as_published import as_published
from llama_cpp import distance, last_logits
from small_models import SUPPORT, token_ids

import qtool

IDS = token_ids(1, 8)


def families():
    found = {
        kind: partial(laptop_models.family_model, name) for name, (kind, _) in reversed(laptop_models.FAMILIES.items())
    }
    found |= {name: partial(vision_models.wrapped, name) for name in vision_models.WRAPPERS}
    return {name: partial(template_models.template_model, name) for name in template_models.FAMILIES} | found


def agrees(found, folder):
    expected = qtool.load(folder).float()(input_ids=IDS, use_cache=False).logits
    return "yes" if (found - expected).norm() < 0.01 * expected.norm() else "WRONG"


def written(source, name, **flags):
    """None where qtool refuses."""
    try:
        return qtool.quantize(source, "int8", source.with_name(name), no_eval=True, **flags)
    except qtool.InputError:
        return None


def in_transformers(report, model):
    if "transformers" not in report.runs_on:
        return "`qtool.load`"
    return agrees(type(model).from_pretrained(report.output)(input_ids=IDS, use_cache=False).logits, report.output)


def in_vllm(report, source, vllm):
    def error_of(folder):
        print(json.dumps([str(folder), 1]), file=vllm.stdin, flush=True)
        return json.loads(vllm.stdout.readline()).get("error")

    if "vllm" not in report.runs_on:
        return "no"
    if not (error := error_of(report.output)):
        return "loads"
    print(error, file=sys.stderr)
    if "._shared_experts._layer." in error:  # a second name for them, which its strict check takes for missing weights
        return "not confirmed"
    return "no, nor as floats" if error_of(source) else "WRONG"


def in_llama_cpp(source):
    how, report = "yes", written(source, "gguf", format="gguf")
    if report is None:
        converter = [sys.executable, SUPPORT / "converter.py", os.environ["LLAMA_CPP_SOURCE"], "MOSTLY_F16", source]
        subprocess.run(converter, check=True, stdout=sys.stderr)
        how, report = "`--template`", written(source, "gguf", template=f"{source}.gguf")
    if report is None:
        return "no"
    found = last_logits(Path(report.output, "model.gguf"), source.parent, context=256)
    how += ", with `mmproj`" if "--mmproj" in report.running_command else ""
    return how if distance(found, qtool.load(report.output)) < 0.05 else "WRONG"


def in_mlx(source):
    if (report := written(source, "mlx", format="mlx")) is None:
        return "no"
    found = mlx_lm.load(report.output)[0](mx.array(IDS.tolist()))
    return agrees(torch.tensor(found.astype(mx.float32).tolist()), report.output)


@torch.no_grad()
def row(name, make, vllm):
    with tempfile.TemporaryDirectory() as scratch:
        model = make()
        source = as_published(vision_models.save_with_its_processor(model, Path(scratch, "source")), name)
        default = written(source, "default")
        in_safetensors = in_transformers(default, model), in_vllm(default, source, vllm)
        return [name, *in_safetensors, in_llama_cpp(source), in_mlx(source)]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    known, loader = families(), [os.environ["VLLM_PYTHON"], SUPPORT.with_name("consumers") / "vllm_loader.py"]
    print("| model type | transformers | vLLM | llama.cpp | mlx-lm |\n|---|---|---|---|---|")
    is_any_wrong = False
    with subprocess.Popen(loader, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for kind in sys.argv[1:] or sorted(known):
            with redirect_stdout(sys.stderr):
                cells = row(kind, known[kind], process)
            print(f"| {' | '.join(cells)} |", flush=True)
            is_any_wrong |= "WRONG" in cells
    sys.exit(is_any_wrong)
