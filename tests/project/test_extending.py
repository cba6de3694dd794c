"""A format, a layout, a stage and a kind of source, each added as docs/architecture.md says."""

from functools import partial

import pytest
import torch
from folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import QUICK, weight_bytes

import qtool
from qtool.methods.catalog import REFINEMENTS, TRANSFORMS
from qtool.methods.stage import Needs, Stage
from qtool.model.sizes import Memory
from qtool.numeric.catalog import FORMATS
from qtool.numeric.minifloat import Minifloat
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.native import Native
from qtool.storage.catalog import DECODERS
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.derived import Derivation, derive

E2M1 = Minifloat(name="e2m1", bits=4, mantissa_bits=1, largest=6)


class Renamed(Native):
    name = "renamed"


class Observer(Stage):
    needs = Needs.DATA

    def memory(self, sizes):
        return Memory(working=2 * 10**9)

    def run(self, task, state):
        own = [name for name in task.formats if name.startswith(state.block.name)]
        task.log.note(own, f"{len(state.rounded)} were rounded")
        return state


class Negated(Decoder):
    scheme = "negated"

    def applies(self):
        return self.config.get("quant_method") == "negated"

    def decoded(self):
        specs = self.checkpoint.specs.items()
        return derive(self.checkpoint, {n: Derivation((n,), spec, partial(self.read, n)) for n, spec in specs})

    def read(self, name):
        return -self.checkpoint.read(name)


@pytest.fixture
def register(monkeypatch):
    return lambda catalog, name, attribute: monkeypatch.setitem(catalog.homes, name, f"{__name__}:{attribute}")


def test_a_format_and_a_layout(register, source_of, command, tmp_path):
    (tmp_path / "r.yaml").write_text("{scheme: {type: e2m1}, transforms: awq, rounding: compensated}")
    job = ["quantize", source_of(), "--recipe", "r.yaml", "--format", "renamed", "--seq-len", 32, "--json"]
    assert command(*job).code == 2
    register(FORMATS, "e2m1", "E2M1")
    register(LAYOUTS, "renamed", "Renamed")
    made = command(*job)
    assert (made.code, made.json["format"], made.json["evaluation"]["kl"] < 0.01) == (0, "renamed", True)
    assert command("verify", "out").code == 0


@pytest.mark.parametrize(
    ("catalog", "recipe", "count"),
    [(TRANSFORMS, "transforms: observer", 0), (REFINEMENTS, "rounding: compensated, refinements: observer", 7)],
)
def test_a_stage_gets_what_it_needs_and_the_plan_counts_its_memory(catalog, recipe, count, register, source, tmp_path):
    register(catalog, "observer", "Observer")
    (tmp_path / "r.yaml").write_text(f"{{scheme: {{type: int4}}, {recipe}}}")
    report = qtool.quantize(source, recipe=tmp_path / "r.yaml", output=tmp_path / "out", samples=4, **QUICK)
    assert report.expected_peak_memory_bytes > 2 * 10**9
    assert {f"{count} were rounded" in entry.note for entry in report.tensors if entry.quantized} == {True}
    assert not any("never reached" in (entry.note or "") for entry in report.tensors)


def test_a_kind_of_source(register, source, shared_result, tmp_path):
    tensors = load_file(source / "model.safetensors")
    save_file({name: torch.neg(tensor) for name, tensor in tensors.items()}, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "negated"})
    register(DECODERS, "negated", "Negated")
    assert "(negated)" in "".join(qtool.quantize(source, "int4", tmp_path / "out", no_eval=True).notes)
    assert weight_bytes(tmp_path / "out") == weight_bytes(shared_result)
