"""Tries qtool on a tiny random model of every causal architecture in transformers, and prints the support table.

    python tests/support/sweep.py [MODEL_TYPE...]

The checks, with stock transformers as the oracle:
A. Scaling, with no rounding, leaves the logits unchanged.
B. The streamed forward equals the ordinary one.
C. In a fresh process, the stock loader opens the `int4` and `awq` folders whole, with the logits that qtool evaluated.
D. Every tensor of the source is quantized or copied, and so is every other file.
E. At least 80% of the weight in its blocks is quantized.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
import textwrap
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from small_models import CPU, QUICK, save, token_ids
from tiny_configs import tiny_model

import qtool
from qtool.common.errors import first_line
from qtool.inputs.builtin import builtin_text
from qtool.model.folds import find_folds
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.streaming.streamable import streamable
from qtool.model.structure.skeleton import float_skeleton
from qtool.model.trace import trace_graph
from qtool.outputs.written import Written
from qtool.storage.checkpoint import Checkpoint

METHODS = ("int4", "awq")
BULK = 0.8
_CAVEATS = ("layout is wrong", "is for vLLM", "cannot run apart", "stays float")


@dataclass
class Outcome:
    status: str = "passes"
    """Or "needs qtool.load", "mostly float", "refused", "wrong" or "not built"."""
    reasons: list = field(default_factory=list)


def sweep(model_types, root):
    outcomes = {}
    for name in model_types:
        with redirect_stdout(sys.stderr):  # XLNet prints as it generates
            outcomes[name] = _try(name, root / name)
        print(name, outcomes[name], file=sys.stderr, flush=True)
    program = [sys.executable, Path(__file__).with_name("stock_logits.py"), *root.glob("*/*.logits")]
    for line in subprocess.run(program, text=True, stdout=subprocess.PIPE, check=True).stdout.splitlines():
        name, fault = json.loads(line)
        outcomes[name] = Outcome("wrong", [f"C: {fault}"])
    return outcomes


@torch.no_grad()
def _try(model_type, place):
    try:
        source = save(tiny_model(model_type), place / "source")
        stock = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        expected = _logits(stock)
        assert expected.isfinite().all(), "its logits are not finite"
    except Exception as error:
        return Outcome("not built", [first_line(error)])
    try:
        (text := place / "text.txt").write_text(builtin_text("evaluation")[:1000], encoding="utf-8")
        # A random model may be chaotic, so its KL says nothing.
        flags = QUICK | {"calib": text, "samples": 4, "eval": text, "eval_samples": 1, "max_kl": 1e6}
        reports = [qtool.quantize(source, method, place / method, **flags) for method in METHODS]
        skeleton, checkpoint = float_skeleton(Checkpoint.open(source), compare_ties=True)
        weights = skeleton.weights_in(checkpoint)
        skeleton = streamable(skeleton, weights, {"input_ids": token_ids(1)}, CPU)
        assert close(_streamed(skeleton, weights), expected), "B"
        stock.load_state_dict(_scaled_at_random(skeleton, weights, reports[-1]), strict=False)
        assert close(_logits(stock), expected), "A"
        for report in reports:
            assert report.ok, report.failure
            if (share := _quantized_share(skeleton, report)) < BULK:
                return Outcome("mostly float", [f"Only {share:.0%} of the blocks' weight is quantized."])
            _check_nothing_is_lost(source, report)
            _hand_to_loader(skeleton, report)
    except qtool.InputError as error:
        return Outcome("refused", [str(error)])
    except Exception as error:
        traceback.print_exc()
        return Outcome("wrong", [repr(error)])
    notes = dict.fromkeys(note for report in reports for note in report.notes if any(s in note for s in _CAVEATS))
    return Outcome("needs qtool.load" if any(map(_needs_own_loader, reports)) else "passes", list(notes))


def _needs_own_loader(report):
    """In qtool's own layout, or with experts that only vLLM takes."""
    return "transformers" not in report.runs_on


def _quantized_share(skeleton, report):
    quantized = {entry.name for entry in report.stored_tensors if entry.quantized}
    sizes = {
        skeleton.stored[key]: math.prod(shape)
        for key, shape in skeleton.shapes.items()
        if key not in skeleton.outer_keys
    }
    return sum(size for name, size in sizes.items() if name in quantized) / sum(sizes.values())


def close(found, expected):
    found, expected = (side.clamp(min=-1e4) for side in (found.flatten(), expected.flatten()))
    return bool((found - expected).norm() <= 1e-3 * expected[expected > -1e4].norm())


def _logits(model):
    return model(input_ids=token_ids(), use_cache=False).logits


def _streamed(skeleton, weights):
    stream = Stream.start(skeleton.runnable(CPU, torch.float32), weights, [token_ids()], ActivationStore())
    stream.run_to_the_end("")
    return torch.cat(list(stream.logits(tokens_at_once=20)))


def _scaled_at_random(skeleton, weights, report):
    """Every fold that qtool would use, with scales that it never tried."""
    stream = Stream.start(skeleton.runnable(CPU, torch.float32), weights, [token_ids(3)[2:]], ActivationStore())
    changed, quantized = {}, {entry.name for entry in report.stored_tensors if entry.quantized}
    for block in load_blocks(stream.skeleton, weights, ""):
        scaled = block
        probe = stream.call(0)
        for fold in find_folds(block, trace_graph(block, skeleton.layers, probe), probe, seed=0):
            if any(skeleton.stored[layer.weight_key] in quantized for layer in fold.consumers):
                scaled = fold.apply(scaled, fold.shared(torch.randn(len(fold.channels)).div(2).exp()))
        changed |= {key: tensor for key, tensor in scaled.tensors.items() if tensor is not block.tensors[key]}
        stream.advance(block)
    return changed


def _check_nothing_is_lost(source, report):
    output = Path(report.output)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, output))
    assert sorted(entry.name for entry in report.tensors) == sorted(before), "D: the report's list"
    for entry in report.stored_tensors:
        if entry.quantized:
            assert any(entry.name.removesuffix("weight") + part in after for part in ("weight_packed", "weight_scales"))
        elif not entry.reason.startswith("tied to"):
            copied = report.method == "int4" and entry.name in before
            assert torch.equal(after[entry.name], before[entry.name]) if copied else entry.name in after, f"D: {entry}"
    for file in (file for file in source.iterdir() if file.name not in ("config.json", "model.safetensors")):
        assert (output / file.name).read_bytes() == file.read_bytes(), f"D: {file.name}"


def _hand_to_loader(skeleton, report):
    """Leaves the evaluated logits for the fresh process, if transformers is to open the folder."""
    output = Path(report.output)
    written = Written.open(output)
    twin = replace(written.outline, blocks=skeleton.blocks, shares_embeddings=skeleton.shares_embeddings)
    evaluated = _streamed(twin, written.weights)
    if _needs_own_loader(report):
        assert close(_logits(qtool.load(output)), evaluated), "C: qtool.load"
    else:
        torch.save((token_ids(), evaluated), output.with_suffix(".logits"))


def _short(reasons):
    return " ".join(
        re.sub(r"^.* this job: | \(\S+\)|(?<=linear layer):.*(?=\.)|, and vLLM.*(?=\.)", "", reason)
        for reason in reasons
    )


def table(outcomes):
    named = {status: [name for name, o in outcomes.items() if o.status == status] for status in ("passes", "not built")}
    built = len(outcomes) - len(named["not built"])
    summary = f"With transformers {transformers.__version__}, {len(named['passes'])} of {built} pass all five checks:"
    rows = [
        f"| {name} | {outcome.status} | {_short(outcome.reasons)} |"
        for name, outcome in outcomes.items()
        if outcome.reasons and outcome.status != "not built"
    ]
    lists = [textwrap.fill(", ".join(names) + ".", 120, break_on_hyphens=False) for names in named.values()]
    rest = "\n".join(["| architecture | result | what qtool says |", "|---|---|---|", *rows])
    return "\n\n".join([summary, lists[0], rest, "The script cannot build a tiny model of these:", lists[1]])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    every = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with tempfile.TemporaryDirectory() as scratch:
        found = sweep(sys.argv[1:] or every, Path(scratch))
    print(table(found))
    sys.exit(any(outcome.status == "wrong" for outcome in found.values()))
