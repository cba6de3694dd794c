"""One job in two processes, on the CPU."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import small_models
import torch
from small_models import QUICK

import qtool
from qtool.common.devices import devices_from
from qtool.jobs.quantize.journal import Journal

DATA = QUICK | {"seq_len": 128, "samples": 32, "eval_samples": 16}
"""Two micro-batches."""
SLOW = pytest.mark.slow


def helpers():
    children = psutil.Process().children()
    return [
        each
        for each in children
        if each.status() != psutil.STATUS_ZOMBIE and "qtool.jobs.quantize.helper" in each.cmdline()
    ]


@pytest.fixture
def source(tmp_path):
    return small_models.save(small_models.build(), tmp_path / "source")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        pytest.param("llama", {"method": "awq", "rounding": "nearest"}, marks=SLOW),
        pytest.param("llama", {"method": "fp8-static", "kv_cache": "fp8"}, marks=SLOW),
        pytest.param("llama", {"method": "best"}, marks=SLOW),
        pytest.param("llama", {"format": "mlx"}, marks=SLOW),
        pytest.param("qwen3", {"gguf_type": "Q4_0,Q8_0"}, marks=SLOW),
        # On fewer windows, a token or two that are routed otherwise decide the KL.
        pytest.param("mixtral", {"method": "gptq", "eval_samples": 128}, marks=SLOW),
    ],
)
def test_two_processes_reach_the_kl_of_one(family, flags, tmp_path):
    experts = small_models.DENSE | {"num_local_experts": 3} if family == "mixtral" else {}
    source = small_models.save(small_models.build(family, **experts), tmp_path / "source")
    one, two = (qtool.quantize(source, output=tmp_path / str(n), processes=n, **DATA | flags) for n in (1, 2))
    assert (one.run.processes, two.run.processes) == (1, 2)
    # A tiny model's KL moves by a tenth with the order of sums.
    assert two.evaluation.kl == pytest.approx(one.evaluation.kl, rel=0.2)
    assert [bool(entry.note) for entry in two.tensors] == [bool(entry.note) for entry in one.tensors]
    assert not helpers()


@pytest.mark.slow
@pytest.mark.parametrize("samples", [32, 80])
def test_two_processes_choose_the_dampings_of_one(samples, tmp_path):
    model = small_models.build("mixtral", **small_models.DENSE, num_local_experts=3, num_hidden_layers=1)
    source, flags = small_models.save(model, tmp_path / "source"), DATA | {"samples": samples, "no_eval": True}
    one, two = (qtool.quantize(source, "gptq", tmp_path / str(n), processes=n, **flags) for n in (1, 2))
    # The order of sums may move a token to another expert, so the counts of tokens are left out.
    dampings = [
        [float(found) for entry in each.stored_tensors for found in re.findall(r"damping ([\d.]+)", entry.note or "")]
        for each in (one, two)
    ]
    assert dampings[0] and dampings[1] == pytest.approx(dampings[0], abs=0.011)  # one step of the last printed digit


@pytest.mark.slow
def test_each_layer_is_rounded_from_every_processs_tokens(tmp_path):
    model = small_models.build("mixtral", **small_models.DENSE, num_local_experts=2, num_hidden_layers=1)
    source = small_models.save(model, tmp_path / "source")
    report = qtool.quantize(source, "gptq", tmp_path / "out", processes=2, no_eval=True, **DATA)
    notes = [entry.note for entry in report.stored_tensors if entry.quantized and "experts" in entry.name]
    assert len(notes) == 6
    assert all("4096 calibration tokens" in note and ";" in note for note in notes)


@SLOW
def test_a_lost_process_is_an_error_and_the_run_resumes_to_the_same_bytes(source, tmp_path, monkeypatch):
    flags, record = DATA | {"processes": 2, "no_eval": True}, Journal.record
    qtool.quantize(source, output=tmp_path / "whole", **flags)

    def record_and_kill(*arguments):
        record(*arguments)
        os.kill(helpers()[0].pid, signal.SIGKILL)

    with monkeypatch.context() as patches, pytest.raises(qtool.MachineError, match="ended with code -9"):
        patches.setattr(Journal, "record", record_and_kill)
        qtool.quantize(source, output=tmp_path / "out", **flags)
    resumed = qtool.quantize(source, output=tmp_path / "out", **flags)
    assert any("after 1 of 2 blocks" in note for note in resumed.notes)
    whole, pieced = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "out"))
    assert whole == pieced


def test_the_plan_says_when_processes_would_be_idle(source, tmp_path):
    def planned(**flags):
        return qtool.quantize(source, output=tmp_path / "out", **DATA | {"device": "meta"} | flags)

    assert any("2 of the 3 processes" in note for note in planned(processes=3).notes)
    with pytest.raises(qtool.InputError, match="a method that calibrates"):
        planned(processes=2, method="int4")
    assert planned(processes=2).expected_peak_memory_bytes > 1.5 * planned().expected_peak_memory_bytes


def test_each_process_needs_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [str(device) for device in devices_from(torch.device("cuda:1"), 2)] == ["cuda:1", "cuda:2"]
    with pytest.raises(qtool.MachineError, match="there are 2"):
        devices_from(torch.device("cuda:1"), 3)


@pytest.mark.parametrize("way", ["processes", "batch", pytest.param("ray", marks=pytest.mark.slow)])
def test_no_process_imports_from_the_working_directory(way, source_of, tmp_path):
    for name in ("torch.py", "yaml.py"):
        (tmp_path / name).write_text("open(__file__ + '.ran', 'w')")
    flags = {
        "source": str(source_of()),
        "method": "gptq",
        "processes": 2,
        "samples": 40,
        "seq_len": 64,
        "no_eval": True,
    }
    (tmp_path / "jobs.yaml").write_text(json.dumps({"jobs": [flags]}))
    alone = ["quantize", flags["source"], "--method=gptq", "--processes=2", "--samples=40", "--seq-len=64", "--no-eval"]
    words = {"processes": alone, "batch": ["batch", "jobs.yaml"], "ray": ["batch", "jobs.yaml", "--ray", "local"]}[way]
    done = subprocess.run([sys.executable, "-m", "qtool", *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.glob("*.ran"))) == (0, []), done.stderr
