"""GGUF files after a template, run by llama.cpp itself. Those from its converter need LLAMA_CPP_SOURCE."""

import subprocess
from unittest.mock import Mock

import gguf
import pytest
from folders import failures
from laptop_models import family_model
from llama_cpp import decoded_logits, distance, last_logits, needs_llama_cpp
from small_models import QUICK, save
from template_models import FAMILIES, template_model
from templates import convert, needs_the_converter, with_own_template

import qtool
from qtool.outputs.gguf.template import matching

pytestmark = needs_llama_cpp
CALIBRATED = {"samples": 4, "seq_len": 32, "no_eval": True}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder that has each family's source, and its template beside it."""
    root = tmp_path_factory.mktemp("converted")
    convert(*(save(template_model(name), root / name) for name in FAMILIES))
    return root


@needs_the_converter
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_logits_that_qtool_evaluates(family, converted, tmp_path):
    source, template, out = converted / family, converted / f"{family}.gguf", tmp_path / "out"
    if (
        family == "qwen3_5_text"
        and subprocess.run(["llama-debug", "-m", template, "-p", "a"], capture_output=True).returncode
    ):
        pytest.skip("this llama.cpp is older than the converter, and cannot load the template itself")
    report = qtool.quantize(source, "awq", out, template=template, gguf_type="Q4_0", **CALIBRATED)
    found = decoded_logits(out / "model.gguf", tmp_path, context=256)
    assert distance(found, qtool.load(out)) < min(0.01, distance(found, template_model(family)) / 3)
    assert report.bits_per_weight < 6 and failures(qtool.verify(out, quick=True)) == {}
    theirs, ours = (gguf.GGUFReader(file) for file in (template, out / "model.gguf"))
    assert [(t.name, list(t.shape)) for t in ours.tensors] == [(t.name, list(t.shape)) for t in theirs.tensors]
    # These two are the source's, where the converter may take a default from its own code.
    of_the_source = ("context_length", "full_attention_interval")
    kept = (key for key in theirs.fields if not (key.startswith(("general.", "GGUF.")) or key.endswith(of_the_source)))
    assert all(ours.fields[key].contents() == theirs.fields[key].contents() for key in kept)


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


@pytest.mark.parametrize("method", ["awq", pytest.param("best", marks=pytest.mark.slow)])
def test_norms_of_equal_values_take_no_change_that_might_reach_the_wrong_one(method, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.outputs.gguf.template.matching._Matcher.likely_name", lambda *args: None)
    model = family_model("gemma3")
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.data.zero_()
    qtool.quantize(save(model, tmp_path / "source"), output=tmp_path / "floats", gguf_type="F16", no_eval=True)
    flags = {"template": tmp_path / "floats/model.gguf", "gguf_type": "Q8_0", **CALIBRATED}
    qtool.quantize(tmp_path / "source", method, tmp_path / "out", **flags)
    assert distance(last_logits(tmp_path / "out/model.gguf", tmp_path), model) < 0.05
    written, given = contents(tmp_path / "out/model.gguf"), contents(tmp_path / "floats/model.gguf")
    assert all(written[name] == given[name] for name in given if name.startswith("blk.0.") and "norm" in name)


def test_other_bad_templates_and_an_unknown_family_name_the_way_out(command, tmp_path):
    _, source, _ = with_own_template("llama", tmp_path)
    qtool.quantize(source, "int4", tmp_path / "packed", format="gguf", no_eval=True)
    causes = {"packed/model.gguf": "quantized already", "none.gguf": "no file", "source/config.json": "damaged"}
    for template, cause in causes.items():
        refused = command("quantize", source, "--template", template)
        assert (refused.code, cause in refused.err) == (2, True)
    refused = command("quantize", save(template_model("olmo2"), tmp_path / "olmo"), "--format", "gguf")
    assert (refused.code, "--template" in refused.err) == (2, True)


@pytest.mark.parametrize("flags", [{"bits": 6, "samples": 2, "seq_len": 32}, {"gguf_type": "Q4_0,Q8_0"}])
def test_a_budget_or_a_set_matches_its_template_once(flags, tmp_path, monkeypatch):
    _, source, template = with_own_template("llama", tmp_path)
    monkeypatch.setattr(matching, "_match_template", spy := Mock(wraps=matching._match_template))
    qtool.quantize(source, "int4", tmp_path / "out", template=template, no_eval=True, **flags)
    assert spy.call_count == 1


def test_a_job_that_gguf_cannot_hold_is_refused_before_the_template_is_opened(source, tmp_path):
    with pytest.raises(qtool.InputError, match="GGUF has no nf4"):
        qtool.quantize(source, "nf4", tmp_path / "out", template=tmp_path / "none.gguf")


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
    assert distance(decoded_logits(tmp_path / "out/model.gguf", tmp_path), qtool.load(tmp_path / "out")) < 0.004
