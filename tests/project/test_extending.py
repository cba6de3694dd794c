"""A format, a layout, a stage and a kind of source, each added as docs/architecture.md says."""

import json
from functools import partial

import laptop_models
import pytest
import torch
from folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import DENSE, QUICK, weight_bytes

import qtool
from qtool.evaluation.catalog import CHECKS
from qtool.evaluation.check import EvalCheck, Finding
from qtool.evaluation.teacher_forcing import Script
from qtool.jobs.quantize import block_loop
from qtool.methods.calibration.two_streams import TwoStreams
from qtool.methods.catalog import ROUNDINGS, TRANSFORMS
from qtool.methods.stage import Needs, Rounding, Transform
from qtool.model.structure.sizes import Memory
from qtool.numeric.catalog import FORMATS
from qtool.numeric.minifloat import Minifloat
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.gguf.families.catalog import FAMILIES
from qtool.outputs.native import Native
from qtool.storage.catalog import DECODERS
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import Derivation, derive

PACKAGE = qtool.__path__[0]
E2M1 = Minifloat(name="e2m1", bits=4, mantissa_bits=1, largest=6)


class Renamed(Native):
    name = "renamed"


class Observer(Transform):
    needs = Needs.HESSIANS

    def memory(self, sizes):
        return Memory(working=2 * 10**9)

    def apply(self, block, formats, statistics, log):
        log.note(statistics.hessians, f"saw {len(statistics.hessians)} layers")


class ByImportance(Rounding):
    needs = Needs.HESSIANS

    def round(self, stacks, statistics, log):
        rounded = {}
        for stack in stacks:
            log.note(stack.names, f"one of {len(stack.weights)}")
            for index, (name, format) in enumerate(zip(stack.names, stack.formats, strict=True)):
                weight, importance = stack.matrix(index), statistics[index].hessian.diagonal()
                rounded[name] = format.quantize(weight, format.fit(weight, importance))
        return rounded


class Forgetful(ByImportance):
    def round(self, stacks, statistics, log):
        return {}


class Sampling(ByImportance):
    needs = Needs.INPUT_SAMPLES


class Negated(Decoder):
    scheme = "negated"

    def applies(self):
        return self.config.get("quant_method") == "negated"

    def decoded(self):
        specs = self.checkpoint.specs.items()
        return derive(self.checkpoint, {n: Derivation((n,), spec, partial(self.read, n)) for n, spec in specs})

    def read(self, name):
        return -self.checkpoint.read(name)


class AlphabetCheck(EvalCheck):
    public_keys = ("letters",)

    def __init__(self, context):
        super().__init__(context)
        ids = context.chat_form.encode("a b c d")[:4]
        self.scripts = [Script(ids, list(enumerate(ids))[1:])]

    def score(self, expected, found):
        return {"letters": len(found.predictions[0])}

    @staticmethod
    def findings(evaluation):
        return [Finding("broken", "it forgot the alphabet")]

    @staticmethod
    def lines(evaluation):
        return {"Alphabet": f"{evaluation.letters} letters compared"}


@pytest.fixture
def register(monkeypatch):
    return lambda catalog, name, attribute: monkeypatch.setitem(catalog.data, name, f"{__name__}:{attribute}")


def test_a_format_and_a_layout(register, source_of, command, tmp_path):
    (tmp_path / "r.yaml").write_text("{scheme: {type: e2m1}, transforms: awq, rounding: compensated}")
    job = ["quantize", source_of(), "--recipe", "r.yaml", "--format", "renamed", "--seq-len", 32, "--json"]
    assert command(*job).code == 2
    register(FORMATS, "e2m1", "E2M1")
    register(LAYOUTS, "renamed", "Renamed")
    made = command(*job)
    assert (made.code, made.json["format"], made.json["evaluation"]["kl"] < 0.01) == (0, "renamed", True)
    assert command("verify", "out").code == 0


def test_a_transform_gets_what_it_needs_and_the_plan_counts_its_memory(register, source, tmp_path):
    register(TRANSFORMS, "observer", "Observer")
    (tmp_path / "r.yaml").write_text("{scheme: {type: int4}, transforms: observer}")
    report = qtool.quantize(source, recipe=tmp_path / "r.yaml", output=tmp_path / "out", samples=4, **QUICK)
    assert report.expected_peak_memory_bytes > 2 * 10**9
    assert {"saw 7 layers" in entry.note for entry in report.tensors if entry.quantized} == {True}
    assert not any("never reached" in (entry.note or "") for entry in report.tensors)


def test_a_rounding_gets_experts_as_one_stack_and_a_dense_layer_as_a_stack_of_one(register, source_of, tmp_path):
    register(ROUNDINGS, "by-importance", "ByImportance")
    mixture = source_of("mixtral", **DENSE, num_local_experts=3)
    report = qtool.quantize(mixture, "int4", tmp_path / "out", rounding="by-importance", samples=4, **QUICK)
    sizes = {("experts" in entry.name, entry.note[-8:]) for entry in report.stored_tensors if entry.quantized}
    assert (sizes, report.ok) == ({(False, "one of 1"), (True, "one of 3")}, True)


@pytest.mark.parametrize(
    ("stage", "keys", "error", "words"),
    [
        ("Forgetful", "", LookupError, "Forgetful.round must return every matrix"),
        ("Sampling", "", TypeError, "cannot have INPUT_SAMPLES"),
        ("ByImportance", "yaqa: true", qtool.InputError, "need compensated rounding"),
        ("ByImportance", "distillation_steps: 2", qtool.InputError, "need compensated rounding"),
    ],
)
def test_a_rounding_that_could_not_do_its_work_is_an_error(stage, keys, error, words, register, source, tmp_path):
    register(ROUNDINGS, "own", stage)
    (tmp_path / "r.yaml").write_text(f"scheme: {{type: int4}}\nrounding: own\n{keys}")
    with pytest.raises(error, match=words):
        qtool.quantize(source, recipe=tmp_path / "r.yaml", output=tmp_path / "out", samples=4, **QUICK)


def test_every_gguf_family_has_a_model_that_llama_cpp_is_tried_on():
    tried = {model_type for model_type, _ in laptop_models.FAMILIES.values()}
    assert set(FAMILIES) - tried == {"bert", "qwen3_vl_text", "qwen3_vl_moe_text"}  # these have tests of their own


def test_each_block_is_calibrated_rounded_and_propagated_in_that_order(source_of, tmp_path, monkeypatch):
    steps = []

    def recorded(owner, name):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: steps.append(name) or step(*given))

    for owner, name in ((block_loop, "calibrate"), (block_loop, "round_block"), (TwoStreams, "propagate")):
        recorded(owner, name)
    qtool.quantize(source_of(), output=tmp_path, samples=2, seq_len=32, no_eval=True)
    assert steps[:6] == ["calibrate", "round_block", "propagate"] * 2


def test_an_evaluation_check(register, source_of, command, tmp_path):
    register(CHECKS, "alphabet", "AlphabetCheck")
    done = command("quantize", source_of(), "--method", "int8", "--seq-len", 32, "--eval-samples", 2)
    assert done.code == 1 and "it forgot the alphabet" in done.out
    for text in (done.out, *((tmp_path / "out" / file).read_text() for file in ("README.md", "qtool-report.html"))):
        assert "Alphabet" in text and "3 letters compared" in text
    assert json.loads((tmp_path / "out/qtool-report.json").read_text())["evaluation"]["letters"] == 3


def test_a_kind_of_source(register, source, shared_result, tmp_path):
    tensors = load_file(source / "model.safetensors")
    save_file({name: torch.neg(tensor) for name, tensor in tensors.items()}, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "negated"})
    register(DECODERS, "negated", "Negated")
    assert "(negated)" in "".join(qtool.quantize(source, "int4", tmp_path / "out", no_eval=True).notes)
    assert weight_bytes(tmp_path / "out") == weight_bytes(shared_result)
