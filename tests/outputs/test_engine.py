"""The check that runs a result in llama.cpp or mlx-lm."""

import json
import shutil
import sys

import gguf
import psutil
import pytest
from folders import edit_config, failures, reseal
from laptop_models import FAMILIES, family_model
from llama_cpp import needs_llama_cpp
from small_models import QUICK, save

import qtool
from qtool.jobs import engine_check

pytestmark = pytest.mark.usefixtures("engines")


def made(family, folder, changes=(), **flags):
    source = save(family_model(family, **dict(changes)), folder / "source")
    return qtool.quantize(source, "int4", folder / "out", max_kl=100, **QUICK | flags)


def engine_line(verdict):
    (check,) = (each for each in verdict.checks if each.name == "engine")
    return check.status, check.detail


@needs_llama_cpp
@pytest.mark.parametrize("flags", [{"gguf_type": "Q4_K_M", "context": 128}, {"gguf_type": "F16"}], ids=["Q4", "F16"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.mostly_slow
def test_no_sound_file_fails(family, flags, tmp_path):
    report = made(family, tmp_path, **flags)
    assert report.ok and report.evaluation.engine_left_out is None, report.failure
    assert report.evaluation.engine.name == "llama.cpp" and report.evaluation.engine.tokens_per_second > 0
    assert not psutil.Process().children()


def set_rotary_base(file):
    field = file.fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] *= 10


def swap_two_tokens(file):
    field = file.fields["tokenizer.ggml.tokens"]
    tokens = [field.parts[index] for index in field.data]
    one, other = [each for each in tokens if len(each) == 3 and bytes(each).isalpha()][-2:]
    one[:], other[:] = other.copy(), one.copy()


def swap_two_tensors(file):
    one, other = (each.data for each in file.tensors if each.name in ("blk.0.ffn_up.weight", "blk.1.ffn_up.weight"))
    one[:], other[:] = other.copy(), one.copy()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (set_rotary_base, "settings differ"),
        (swap_two_tokens, "tokenizer differs"),
        (swap_two_tensors, "weights differ"),
    ],
)
def test_a_wrong_file_fails_in_the_engine_which_says_what_differs(damage, cause, tmp_path):
    made("llama", tmp_path, gguf_type="Q4_K_M")
    out = tmp_path / "out"
    assert engine_line(qtool.verify(out))[0] == "passed"
    damage(gguf.GGUFReader(out / "model.gguf", "r+"))
    assert engine_line(qtool.verify(out))[0] == "skipped"  # it is no longer known to be qtool's
    reseal(out)
    assert cause in failures(qtool.verify(out, quick=True, engine="auto"))["engine"]


@needs_llama_cpp
def test_a_mismatch_fails_the_gate_of_quantize_whatever_the_kl_limit(tmp_path, monkeypatch):
    run = engine_check.EngineCheck.run

    def with_a_wrong_header(self, why_not):
        set_rotary_base(gguf.GGUFReader(self.written.checkpoint.folder / "model.gguf", "r+"))
        return run(self, why_not)

    monkeypatch.setattr(engine_check.EngineCheck, "run", with_a_wrong_header)
    report = made("llama", tmp_path, gguf_type="Q8_0")
    assert not report.ok and "llama.cpp runs another model" in report.failure
    assert "llama.cpp runs another model" in (tmp_path / "out/README.md").read_text()


@needs_llama_cpp
def test_another_tool_s_file_runs_only_when_asked(tmp_path):
    made("llama", tmp_path, gguf_type="Q8_0", engine="none")
    file = shutil.copy(tmp_path / "out/model.gguf", tmp_path / "theirs.gguf")
    flags = {"against": tmp_path / "source", "max_kl": 100, **QUICK}
    assert "--engine auto" in engine_line(qtool.verify(file, **flags))[1]
    assert qtool.verify(file, engine="auto", **flags).evaluation.engine.kl < 0.01


def test_with_no_engine_the_result_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    report = made("llama", tmp_path, gguf_type="Q8_0")
    assert report.ok and json.loads((tmp_path / "out/qtool-report.json").read_text())["evaluation"]["engine"] is None
    assert "not checked in llama.cpp" in (tmp_path / "out/README.md").read_text()
    assert engine_line(qtool.verify(tmp_path / "out"))[0] == "skipped"


@pytest.mark.parametrize(
    ("code", "is_ok", "said"),
    [
        ("import time; time.sleep(60)", True, "took more than"),
        ("raise SystemExit(\"error loading model: unknown model architecture: 'x'\")", True, "unknown model"),
        ("raise SystemExit('error loading model: missing tensor')", False, "missing tensor"),
    ],
    ids=["hangs", "too old", "refuses"],
)
def test_only_an_engine_that_refuses_the_file_fails_it(code, is_ok, said, tmp_path, monkeypatch):
    server = tmp_path / "llama-server"
    server.write_text(f"#!{sys.executable}\n{code}\n")
    server.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(engine_check, "_SECONDS", 2)
    report = made("llama", tmp_path, gguf_type="Q8_0")
    assert report.ok == is_ok and said in (report.failure or report.evaluation.engine_left_out)
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        pytest.param("llama", {"head_dim": 128}, "gguf", marks=needs_llama_cpp, id="rotated and permuted"),
        pytest.param("llama", {}, "gguf", marks=needs_llama_cpp, id="not rotated"),
        pytest.param("qwen3.5", {}, "gguf", marks=needs_llama_cpp, id="hybrid"),
        pytest.param("gemma4", {}, "gguf", marks=needs_llama_cpp, id="shared keys"),
        pytest.param("qwen3", {}, "mlx", id="mlx"),
    ],
)
def test_the_evaluation_rounds_the_cache_as_the_engine_does(family, changes, layout, tmp_path):
    if layout == "mlx":
        pytest.importorskip("mlx_lm")
    flags = {"gguf_type": "F16"} if layout == "gguf" else {"format": "mlx"}
    report = made(family, tmp_path, changes, kv_cache="Q4_0", **flags)
    expected_flag = "-ctk q4_0 -ctv q4_0" if layout == "gguf" else "--kv-bits 4"
    assert expected_flag in (tmp_path / "out/README.md").read_text()
    # The allowance is five times the effect of the cache, which a rounding of its own would double.
    effect = report.evaluation.graded_predictions.allowed_kl / 5
    assert report.ok and report.evaluation.engine.kl < 0.5 * effect


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3", "qwen3.5", "lfm2"])
@pytest.mark.mostly_slow
def test_mlx_lm_runs_a_sound_folder(family, tmp_path):
    pytest.importorskip("mlx_lm")
    report = made(family, tmp_path, format="mlx")
    assert report.ok and report.evaluation.engine.name == "mlx", report.failure


def test_mlx_lm_shows_a_changed_setting_and_runs_no_code_of_the_folder_s(tmp_path):
    pytest.importorskip("mlx_lm")
    made("llama", tmp_path, format="mlx")
    out = tmp_path / "out"
    edit_config(out, rope_theta=5.0, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    assert engine_line(qtool.verify(out, quick=True, engine="auto"))[0] == "failed"
    edit_config(out, model_file="own.py")
    assert "own Python code" in engine_line(qtool.verify(out, quick=True, engine="auto"))[1]
