"""The same results on a GPU as on a CPU. Skipped where there is none."""

import pytest
import torch
from small_models import QUICK

import qtool

pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
    ],
)


@pytest.mark.parametrize("method", ["int4", "int8", "nf4", "nf4-double", "fp8", "fp8-block"])
def test_data_free_methods_write_the_same_bytes(device, method, source_of, tmp_path):
    here = qtool.quantize(source_of(), method, tmp_path / "cpu", **QUICK)
    there = qtool.quantize(source_of(), method, tmp_path / "gpu", **QUICK | {"device": device})
    assert there.files == here.files
    assert there.evaluation.kl == pytest.approx(here.evaluation.kl, rel=0.02, abs=1e-6)


def test_awq_is_as_good_and_verifies_on_a_cpu(device, source_of, tmp_path):
    here = qtool.quantize(source_of(), "awq", tmp_path / "cpu", **QUICK)
    there = qtool.quantize(source_of(), "awq", tmp_path / "gpu", **QUICK | {"device": device})
    assert there.evaluation.kl == pytest.approx(here.evaluation.kl, rel=0.25)
    assert qtool.verify(tmp_path / "gpu", device="cpu").ok
