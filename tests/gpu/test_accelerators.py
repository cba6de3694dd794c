"""The same results on a GPU as on a CPU. Skipped where there is none, unless QTOOL_TEST_DEVICE names a device."""

import os

import pytest
import torch
from main_jobs import MAIN_JOBS, assert_equal_within_noise, main_job
from small_models import QUICK, WIDE, model_files, save, stack, token_ids, weight_bytes
from tiny_configs import tiny_model

import qtool
from qtool.methods.placement import rounding_device
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.kernels import fusing
from qtool.outputs.gguf.block_bytes import pack_blocks
from qtool.storage.shards import ShardWriter


@pytest.fixture
def device():
    present = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    return os.environ.get("QTOOL_TEST_DEVICE") or present or pytest.skip("no CUDA or MPS device")


@pytest.mark.parametrize("method", ["int4", "int8", "nf4", "nf4-double", "fp8", "fp8-block", "fp8-dynamic", "mxfp8"])
def test_data_free_methods_write_the_same_bytes(device, method, source_of, tmp_path):
    if method == "nf4-double":
        pytest.importorskip("bitsandbytes")
    here = qtool.quantize(source_of(), method, tmp_path / "cpu", **QUICK)
    there = qtool.quantize(source_of(), method, tmp_path / "gpu", **QUICK | {"device": device})
    assert model_files(there.files) == model_files(here.files)
    assert there.evaluation.kl == pytest.approx(here.evaluation.kl, rel=0.02, abs=1e-6)


CALIBRATED = {
    "awq": ({}, {"method": "awq"}),
    "awq, nearest": ({}, {"method": "awq", "rounding": "nearest"}),
    "bf16": ({"dtype": torch.bfloat16}, {"method": "gptq"}),
    "best": ({}, {"method": "best"}),
    "nf4": ({}, {"method": "nf4", "rounding": "compensated", "format": "qtool"}),
    "fp8": ({}, {"method": "fp8-block", "rounding": "compensated"}),
    "awq layout": ({}, {"method": "gptq", "format": "awq"}),
    "gguf, tied": (WIDE, {"method": "gptq", "format": "gguf"}),
    "gguf, untied": (WIDE | {"tie_word_embeddings": False}, {"method": "gptq", "gguf_type": "Q4_0"}),
    "budget": ({}, {"method": "gptq", "bits": 3.5}),
    "experts": (None, {"method": "awq"}),
    "w8a8, fp8 cache": ({}, {"method": "w8a8", "kv_cache": "fp8"}),
    "nvfp4": ({}, {"method": "nvfp4"}),
    "mxfp4": ({}, {"method": "mxfp4"}),
    "fp8-static experts": (None, {"method": "fp8-static", "format": "compressed-tensors"}),
}


@pytest.mark.parametrize("case", CALIBRATED)
def test_calibrated_methods_are_as_good_and_verify_on_a_cpu(device, case, source_of, tmp_path):
    changes, flags = CALIBRATED[case]
    source = save(tiny_model("mixtral"), tmp_path / "source") if changes is None else source_of(**changes)
    here = qtool.quantize(source, output=tmp_path / "cpu", **flags, **QUICK)
    there = qtool.quantize(source, output=tmp_path / "gpu", **flags, **QUICK | {"device": device})
    assert there.evaluation.kl < 1.5 * here.evaluation.kl
    assert qtool.verify(tmp_path / "gpu", device="cpu").ok


@pytest.mark.parametrize("case", MAIN_JOBS)
def test_the_main_job_is_as_good_as_on_a_cpu(device, case, source_of, tmp_path):
    source, flags = main_job(case, source_of)
    here = qtool.quantize(source, output=tmp_path / "cpu", **flags)
    there = qtool.quantize(source, output=tmp_path / "gpu", **flags | {"device": device})
    assert_equal_within_noise(there, here)
    assert qtool.verify(tmp_path / "gpu", device="cpu").ok


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_gguf_blocks_are_packed_to_the_same_bytes(device, kind):
    quantized = GGML_TYPES[kind].quantize(torch.randn(4, 512))
    assert torch.equal(pack_blocks(quantized.to(device)).cpu(), pack_blocks(quantized))


def test_a_folder_verifies_and_runs_on_the_device(device, result):
    assert qtool.verify(result, device=device).ok
    with torch.no_grad():
        expected, found = (qtool.load(result, place)(token_ids().to(place)).logits.cpu() for place in ("cpu", device))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["int4", "int8"])
@torch.no_grad()
def test_packed_layers_take_the_fused_product_and_give_their_codes_back(device, method, source_of, tmp_path):
    if device.startswith("mps") or (device.startswith("cuda") and torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("torch's int4 kernel needs a CPU, or Ampere or later")
    qtool.quantize(source_of(dtype=torch.bfloat16), method, tmp_path, device="cpu", no_eval=True)
    here, there = (qtool.load(tmp_path, place).model.layers[0].mlp.down_proj for place in ("cpu", device))
    x = torch.randn(3, here.in_features).bfloat16()
    expected = x.float() @ here.packed.decode().T
    assert "planes" in dict(there.named_buffers())
    assert (there(x.to(device)).cpu() - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(there.packed.decode().cpu(), here.packed.decode())


def test_a_run_resumes_to_the_same_bytes(device, source_of, tmp_path, monkeypatch):
    job, write = {"method": "gptq", "device": device, "seq_len": 32, "no_eval": True}, ShardWriter.write

    def stopping(self, name, tensor):
        if "layers.1.mlp" in name:
            raise KeyboardInterrupt
        write(self, name, tensor)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "write", stopping)
        qtool.quantize(source_of(), output=tmp_path / "out", **job)
    assert "Resumed" in "".join(qtool.quantize(source_of(), output=tmp_path / "out", **job).notes)
    qtool.quantize(source_of(), output=tmp_path / "unbroken", **job)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "unbroken")


def test_triton_rounds_on_the_card_as_well_as_the_cpu_does_without_it(device, source_of, tmp_path, monkeypatch):
    if not device.startswith("cuda"):
        pytest.skip("Triton's kernels are for CUDA")
    source, flags = main_job("default, gguf, dense", source_of)
    reports = {}
    for switch in "01":
        monkeypatch.setenv("QTOOL_TRITON", switch)
        report = qtool.quantize(source, output=tmp_path / switch, **flags | {"device": device})
        reports[rounding_device(torch.device(device)).type] = report
    assert fusing._is_sound and all(fusing._is_sound.values())
    assert_equal_within_noise(reports["cuda"], reports["cpu"])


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
    pytest.importorskip("bitsandbytes")
    packed, state = qtool.quantize_4bit(torch.randn(129, 65, device=device), compress_statistics=True)
    tensors = packed, state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code
    assert {tensor.device.type for tensor in tensors} == {torch.device(device).type}
