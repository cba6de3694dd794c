"""Whole jobs on a stand-in device, which fails on any operation that mixes its tensors with the CPU's."""

import pytest
import stand_in
from main_jobs import MAIN_JOBS, NOISE, main_job
from small_models import WIDE, weight_bytes

import qtool


@pytest.mark.parametrize("case", MAIN_JOBS)
@pytest.mark.mostly_slow
def test_the_main_job_is_as_good_as_on_a_cpu_and_a_mac_rounds_on_its_cpu(case, source_of, tmp_path):
    source, flags = main_job(case, source_of)
    expected = qtool.quantize(source, output=tmp_path / "cpu", **flags).evaluation.kl
    for kind in ("cuda", "mps"):
        report, usage = stand_in.run(kind, qtool.quantize, source, output=tmp_path / kind, **flags)
        print(case, kind, report.evaluation.kl / expected)
        assert report.evaluation.kl == pytest.approx(expected, rel=NOISE)
        assert any("kernels.fusing" in line for line in usage.waits) == (kind == "cuda")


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
