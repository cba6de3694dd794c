"""GGUF files after a template, run by llama.cpp itself. Those from its converter need LLAMA_CPP_SOURCE."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from folders import failures
from laptop_models import family_model
from llama_cpp import distance, last_logits, needs_llama_cpp
from small_models import QUICK, SUPPORT, save
from template_models import FAMILIES, template_model

import qtool

pytestmark = needs_llama_cpp
needs_the_converter = pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="LLAMA_CPP_SOURCE is not set")
CALIBRATED = {"samples": 4, "seq_len": 32, "no_eval": True}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder that has each family's source, and its template beside it."""
    root = tmp_path_factory.mktemp("converted")
    sources = [save(template_model(name), root / name) for name in FAMILIES]
    program = [sys.executable, SUPPORT / "converter.py", os.environ["LLAMA_CPP_SOURCE"], "MOSTLY_F16"]
    subprocess.run([*program, *sources], check=True)
    return root


@needs_the_converter
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_logits_that_qtool_evaluates(family, converted, tmp_path):
    source, template, out = converted / family, converted / f"{family}.gguf", tmp_path / "out"
    report = qtool.quantize(source, "awq", out, template=template, gguf_type="Q4_0", **CALIBRATED)
    found = last_logits(out / "model.gguf", tmp_path, context=256)
    # llama.cpp rounds the inputs too, which moves the logits far less than rounding the weights does.
    assert distance(found, qtool.load(out)) < min(0.05, distance(found, template_model(family)) / 3)
    assert report.bits_per_weight < 6 and failures(qtool.verify(out, quick=True)) == {}
    theirs, ours = (gguf.GGUFReader(file) for file in (template, out / "model.gguf"))
    assert [(t.name, list(t.shape)) for t in ours.tensors] == [(t.name, list(t.shape)) for t in theirs.tensors]
    kept = (key for key in theirs.fields if key not in ("general.file_type", "GGUF.kv_count"))
    assert all(ours.fields[key].contents() == theirs.fields[key].contents() for key in kept)


def with_own_template(family, folder, **changes):
    """qtool's own float file, which the other tests hold against transformers, serves where there is no converter."""
    model = family_model(family, **changes)
    qtool.quantize(save(model, folder / "source"), output=folder / "floats", gguf_type="F16", no_eval=True)
    return model, folder / "source", folder / "floats/model.gguf"


def contents(file):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3.5_moe", "gemma3", "granite4_hybrid", "gpt_oss", "gemma4_moe"])
@pytest.mark.mostly_slow
def test_a_template_gives_the_bytes_that_the_family_s_description_gives(family, tmp_path):
    _, source, template = with_own_template(family, tmp_path)
    qtool.quantize(source, "awq", tmp_path / "described", gguf_type="Q4_0", **CALIBRATED)
    report = qtool.quantize(source, "awq", tmp_path / "out", template=template, gguf_type="Q4_0", **CALIBRATED)
    assert contents(tmp_path / "out/model.gguf") == contents(tmp_path / "described/model.gguf")
    assert any("folded into" in (entry.note or "") for entry in report.stored_tensors)


def rewritten(template, target, change):
    """`change` takes a tensor's name and values, and gives the tensors to write in its place."""
    reader = gguf.GGUFReader(template)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    writer.add_string("general.description", "Converted in /home/someone/models/secret")
    for tensor in reader.tensors:
        for name, values in change(tensor.name, np.array(tensor.data)).items():
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def test_what_a_converter_rescaled_is_kept_listed_and_never_scaled_again(tmp_path):
    """Twice the norm and half the matrices that read it are the same model."""
    model, source, template = with_own_template("llama", tmp_path, mlp_bias=False, attention_bias=False)
    factors = {"blk.0.ffn_norm.weight": 2, "blk.0.ffn_gate.weight": 0.5, "blk.0.ffn_up.weight": 0.5}
    template = rewritten(template, tmp_path / "t.gguf", lambda name, values: {name: values * factors.get(name, 1)})
    report = qtool.quantize(source, "awq", tmp_path / "out", template=template, gguf_type="Q8_0", samples=4, **QUICK)
    assert all(name in " ".join(report.notes) for name in factors) and report.evaluation.grade == "lossless"
    written = contents(tmp_path / "out/model.gguf")
    assert all(written[name] == contents(template)[name] for name in factors)
    assert distance(last_logits(tmp_path / "out/model.gguf", tmp_path), model) < 0.03
    assert failures(qtool.verify(tmp_path / "out", device="cpu")) == {}
    assert not any(
        b"/home/someone" in file.read_bytes() or b"t.gguf" in file.read_bytes() for file in (tmp_path / "out").iterdir()
    )


def test_norms_of_equal_values_take_no_scale_that_might_reach_the_wrong_one(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.outputs.gguf.template.matching._name_map", lambda *args: None)
    model = family_model("gemma3")
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.data.zero_()
    qtool.quantize(save(model, tmp_path / "source"), output=tmp_path / "floats", gguf_type="F16", no_eval=True)
    flags = {"template": tmp_path / "floats/model.gguf", "gguf_type": "Q8_0", **CALIBRATED}
    qtool.quantize(tmp_path / "source", "awq", tmp_path / "out", **flags)
    assert distance(last_logits(tmp_path / "out/model.gguf", tmp_path), model) < 0.05


@pytest.mark.parametrize("name", ["blk.1.attn_v.weight", "blk.0.ffn_norm.weight", "token_embd.weight"])
def test_a_template_of_other_weights_is_refused(name, tmp_path):
    _, source, template = with_own_template("llama", tmp_path)

    def tuned(own, values):
        nudge = 1 + 0.01 * np.random.default_rng(0).standard_normal(values.shape)
        return {own: (values * nudge).astype(values.dtype) if own == name else values}

    with pytest.raises(qtool.InputError, match="has other weights than the source"):
        qtool.quantize(source, "int4", tmp_path / "out", template=rewritten(template, tmp_path / "t.gguf", tuned))
    assert not (tmp_path / "out").exists()


def test_other_bad_templates_and_an_unknown_family_name_the_way_out(command, tmp_path):
    _, source, _ = with_own_template("llama", tmp_path)
    qtool.quantize(source, "int4", tmp_path / "packed", format="gguf", no_eval=True)
    causes = {"packed/model.gguf": "quantized already", "none.gguf": "no file", "source/config.json": "damaged"}
    for template, cause in causes.items():
        refused = command("quantize", source, "--template", template)
        assert (refused.code, cause in refused.err) == (2, True)
    refused = command("quantize", save(template_model("olmo2"), tmp_path / "olmo"), "--format", "gguf")
    assert (refused.code, "--template" in refused.err) == (2, True)


def test_splits_sets_and_budgets_work_with_a_template(tmp_path):
    model, source, whole = with_own_template("qwen3_moe", tmp_path, hidden_size=256)
    qtool.quantize(source, output=tmp_path / "split", gguf_type="F16", shard_size="500kB", no_eval=True)
    flags = {"template": min((tmp_path / "split").glob("*.gguf")), "no_eval": True}
    report = qtool.quantize(source, "int4", tmp_path / "set", gguf_type="Q4_K_M,Q8_0", shard_size="300kB", **flags)
    assert all(len(variant.files) > 1 for variant in report.variants) and qtool.verify(tmp_path / "set", quick=True).ok
    assert distance(last_logits(tmp_path / "set" / report.variants[1].files[0], tmp_path), model) < 0.05
    limit = whole.stat().st_size // 3
    report = qtool.quantize(source, "int4", tmp_path / "out", template=whole, max_size=limit, samples=4, **QUICK)
    assert 0.9 * limit < (tmp_path / "out/model.gguf").stat().st_size <= limit
    assert distance(last_logits(tmp_path / "out/model.gguf", tmp_path), qtool.load(tmp_path / "out")) < 0.05
