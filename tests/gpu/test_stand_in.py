"""Whole jobs on a stand-in device, which fails on any operation that mixes its tensors with the CPU's."""

import pytest
import stand_in
import torch
from main_jobs import MAIN_JOBS, assert_equal_within_noise, main_job
from small_models import WIDE, weight_bytes

import qtool
from qtool.model.structure.sizes import WIDEST_FULL_HESSIAN


@pytest.mark.parametrize("case", MAIN_JOBS)
@pytest.mark.mostly_slow
def test_the_main_job_is_as_good_as_on_a_cpu_and_a_mac_rounds_on_its_cpu(case, source_of, tmp_path):
    source, flags = main_job(case, source_of)
    expected = qtool.quantize(source, output=tmp_path / "cpu", **flags)
    for kind in ("cuda", "mps"):
        report, usage = stand_in.run(kind, qtool.quantize, source, output=tmp_path / kind, **flags)
        assert_equal_within_noise(report, expected)
        assert any("kernels.fusing" in line for line in usage.waits) == (kind == "cuda")


def test_a_mac_factorizes_a_wide_layer_s_sketch_on_its_cpu(source_of, tmp_path):
    source = source_of(intermediate_size=WIDEST_FULL_HESSIAN + 128, num_hidden_layers=1)
    flags = {"device": "cpu", "seq_len": 64, "samples": 8, "eval_samples": 8}
    report, usage = stand_in.run("mps", qtool.quantize, source, output=tmp_path / "mps", **flags)
    assert torch.float64 not in usage.dtypes
    assert_equal_within_noise(report, qtool.quantize(source, output=tmp_path / "cpu", **flags))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_statistics_from_a_device_give_the_bytes_of_a_direct_run_under_a_budget(kind, source_of, tmp_path):
    source = source_of(**WIDE | {"tie_word_embeddings": False})
    data = {"device": "cpu", "seq_len": 32, "samples": 8}
    job = {"bits": 4.5, "format": "compressed-tensors", "no_eval": True}
    stand_in.run(kind, qtool.measure, source, tmp_path / "stats", **data)
    stand_in.run(kind, qtool.quantize, source, "fast", tmp_path / "direct", **data, **job)
    stand_in.run(kind, qtool.quantize, source, output=tmp_path / "stored", stats=tmp_path / "stats", **job)
    assert weight_bytes(tmp_path / "stored") == weight_bytes(tmp_path / "direct")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.slow
def test_the_default_runs_under_a_budget_with_i_quants_and_an_untied_head(kind, source_of, tmp_path):
    source = source_of(**WIDE | {"tie_word_embeddings": False})
    flags = {"device": "cpu", "seq_len": 32, "samples": 8, "format": "gguf", "bits": 3.2, "no_eval": True}
    _, usage = stand_in.run(kind, qtool.quantize, source, output=tmp_path / "out", **flags)
    assert any("iquant_bytes" in line for line in usage.waits)  # so they were packed on the device
    assert qtool.verify(tmp_path / "out", device="cpu").ok
