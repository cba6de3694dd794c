"""What qtool asks of MPS, checked without a Mac against PyTorch's own list of kernels."""

from collections import defaultdict
from importlib.resources import files

import pytest
import stand_in
import torch
import yaml
from main_jobs import main_job
from torch.utils._python_dispatch import TorchDispatchMode

import qtool
from qtool.methods.damping import ClippedHessianStats, damped_factor
from qtool.numeric.server_floats import FP8_BLOCKS
from qtool.planning.assign import scheme_format
from qtool.schema.recipe import read_recipe, shipped_recipe


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation.overloadpacket.__name__, kwargs or {}))
        return operation(*args, **kwargs or {})


@pytest.fixture(scope="module")
def without_a_kernel():
    """The operators that have a CPU kernel and none for MPS."""
    backends = defaultdict(str)
    listed = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    for entry in yaml.load(listed, yaml.CSafeLoader):
        name = entry["func"].partition("(")[0].partition(".")[0].rstrip("_")
        backends[name] += " ".join(entry.get("dispatch", ())).replace(",", " ") + " "
    return {name for name, keys in backends.items() if "CPU" in keys.split() and "MPS" not in keys.split()}


@pytest.mark.parametrize("method", ["int4", "nf4", "fp8-block", "fp8-channel", "mxfp4", "mxfp8"])
def test_rounding_uses_only_operators_that_mps_has(method, without_a_kernel):
    format = scheme_format(read_recipe(shipped_recipe(method)).scheme)
    if method == "fp8-block":
        format = FP8_BLOCKS
    with Recorded() as recorded:
        format.quantize(torch.empty(256, 256, device="meta"))
    assert recorded.calls and not {name.rstrip("_") for name, _ in recorded.calls} & without_a_kernel


@pytest.mark.parametrize(
    "case", ["fast, gguf, experts", "default, gguf, dense", "default, compressed-tensors, experts"]
)
def test_the_main_job_uses_only_operators_and_dtypes_that_mps_has(case, without_a_kernel, source_of, tmp_path):
    source, flags = main_job(case, source_of)
    _, usage = stand_in.run("mps", qtool.quantize, source, output=tmp_path / "out", **flags)
    assert usage.operators["mm"] and torch.float64 not in usage.dtypes
    assert not {name.rstrip("_") for name in usage.operators} & without_a_kernel


def test_a_temporary_goes_to_a_device_other_than_cuda_by_a_blocking_copy(monkeypatch):
    monkeypatch.setattr("qtool.methods.damping.factorize", lambda *given, **named: None)
    with torch.device("meta"):
        hessians = torch.empty(1, 64, 64)
        ordinary = ClippedHessianStats(torch.empty(64), torch.empty(16, 16))
    with Recorded() as recorded:
        damped_factor(hessians, [100], [ordinary])
    copies = [options for name, options in recorded.calls if name == "_to_copy" and "device" in options]
    assert copies and not any(options.get("non_blocking") for options in copies)
