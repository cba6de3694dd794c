"""The same results on a GPU as on a CPU. Skipped where there is none."""

import pytest
import torch
from small_models import QUICK, model_files, stack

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
    assert model_files(there.files) == model_files(here.files)
    assert there.evaluation.kl == pytest.approx(here.evaluation.kl, rel=0.02, abs=1e-6)


def test_awq_is_as_good_and_verifies_on_a_cpu(device, source_of, tmp_path):
    here = qtool.quantize(source_of(), "awq", tmp_path / "cpu", **QUICK)
    there = qtool.quantize(source_of(), "awq", tmp_path / "gpu", **QUICK | {"device": device})
    assert there.evaluation.kl == pytest.approx(here.evaluation.kl, rel=0.25)
    assert qtool.verify(tmp_path / "gpu", device="cpu").ok


@pytest.mark.parametrize("method", ["int4", "int8", "nf4", "fp8", "fp8-480", "fp6", "fp12"])
def test_a_module_gets_the_same_codes_and_moves(device, method):
    module, x = stack(), torch.randn(10, 10)
    here, there = qtool.quantize_module(module, method), qtool.quantize_module(module.to(device), method)
    torch.testing.assert_close(there.state_dict(), here.state_dict(), atol=0, rtol=0, check_device=False)
    assert qtool.compare(module, there, x).mse == pytest.approx(qtool.compare(module, here, x).mse, rel=0.02)
    torch.testing.assert_close(here(x), here.to(device)(x.to(device)).cpu())


@pytest.mark.parametrize("method", ["embedding-int8", "embedding-int4"])
def test_bags_get_the_same_codes_and_pool_alike(device, method):
    bag, indices = torch.nn.EmbeddingBag(50, 7, mode="mean"), torch.randint(50, (4, 3))
    here, there = qtool.quantize_module(bag, method), qtool.quantize_module(bag.to(device), method)
    torch.testing.assert_close(there.state_dict(), here.state_dict(), atol=0, rtol=0, check_device=False)
    torch.testing.assert_close(there(indices.to(device)).cpu(), here(indices))


def test_quantize_4bit_stays_on_the_device(device):
    packed, state = qtool.quantize_4bit(torch.randn(129, 65, device=device), compress_statistics=True)
    tensors = packed, state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code
    assert {tensor.device.type for tensor in tensors} == {device}
