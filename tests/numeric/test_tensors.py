"""Small floats in groups, and the other tensor codecs."""

import math
import os
import random
import shutil
import sys
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch

import qtool
from qtool.numeric.catalog import named_format

# Bits, and the largest error as a share of the group's largest magnitude.
CODECS = {
    "fp8": (8, 1 / 27),
    "fp8-480": (8, 1 / 29),
    "fp6": (6, 1 / 13),
    "fp12": (12, 1 / 500),
    "int4": (4, 0.4),
    "int8": (8, 0.03),
    "nf4": (4, 0.16),
}
QPYTORCH = {"fp8-480": (4, 3, 480), "fp6": (3, 2, 28), "fp12": (4, 7, 510)}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def float_quantize():
    if not shutil.which("c++"):
        pytest.skip("QPyTorch compiles itself on import, and there is no C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
        from qtorch.quant import float_quantize
    return float_quantize


def errors_beside_qpytorch(float_quantize, name, grid, seed, shape, rows):
    exponent, mantissa, largest = QPYTORCH[grid]
    x = torch.rand(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    groups = x.float().view(-1, 128)
    peaks = groups.abs().amax(1, keepdim=True)
    theirs = float_quantize(groups / peaks * largest, exponent, mantissa, "nearest") * peaks / largest
    ours = qtool.quantize_tensor(x, name, group_size=128).dequantize(rows=rows)
    chosen = slice(None) if rows is None else rows
    pairs = (ours, theirs.bfloat16().view(shape)[chosen])
    return [float((found.float() - x[chosen].float()).abs().mean()) for found in pairs]


@pytest.mark.parametrize(("shape", "rows"), [((4, 1024), None), ((4, 1, 1024), [1, 3])])
@pytest.mark.slow
class TestBesideQPyTorch:
    @pytest.mark.parametrize("name", QPYTORCH)
    def test_each_draw(self, name, shape, rows, float_quantize):
        for seed in range(100):
            ours, theirs = errors_beside_qpytorch(float_quantize, name, name, seed, shape, rows)
            assert abs(ours - theirs) < 0.0004

    def test_e4m3fn_on_average(self, shape, rows, float_quantize):
        draws = [errors_beside_qpytorch(float_quantize, "fp8", "fp8-480", seed, shape, rows) for seed in range(100)]
        assert abs(sum(ours - theirs for ours, theirs in draws) / 100) < 0.0004


@pytest.mark.parametrize("name", QPYTORCH)
@pytest.mark.slow
def test_every_code_is_on_the_grid_of_qpytorch(name, float_quantize):
    exponent, mantissa, largest = QPYTORCH[name]
    format, unit = named_format(name), {"scales": torch.ones(1, 1)}
    values = format.decode(torch.arange(2**format.bits, dtype=torch.int16)[None], unit)
    assert (values.max(), len(values.unique())) == (largest, 2**format.bits - 1)
    between = torch.lerp(values[:, :-1], values[:, 1:], 0.4)
    assert torch.equal(
        format.decode(format.encode(between, unit), unit), float_quantize(between, exponent, mantissa, "nearest")
    )


@pytest.mark.parametrize(("name", "bits"), [("fp8", 8), ("fp6", 6), ("fp12", 12)])
def test_values_are_truly_packed_with_the_scales_apart(name, bits):
    quantized = qtool.quantize_tensor(torch.rand(4, 1024).bfloat16(), name, group_size=128)
    assert (quantized.codes.dtype, quantized.codes.shape) == (torch.uint8, (4, 1024 * bits // 8))
    assert quantized.scales.shape == (4, 8)
    assert quantized.nbytes == 4096 * bits // 8 + 32 * 4


def test_only_the_rows_asked_for_are_decoded(monkeypatch):
    quantized, seen = qtool.quantize_tensor(torch.rand(50, 2, 256), "fp6"), []
    decode = type(named_format("fp6")).decode
    monkeypatch.setattr(type(named_format("fp6")), "decode", lambda *args: seen.append(len(args[1])) or decode(*args))
    quantized.dequantize(rows=[1, 3])
    assert seen == [4]
    with pytest.raises(qtool.InputError, match="row 50 of 50"):
        quantized.dequantize(rows=[50])


def random_tensor(draw, dtype):
    shape = [draw.choice([0, 1, 1, 2, 3, 5, 7]) for _ in range(draw.randrange(3))]
    shape += [draw.choice([0, 1, 31, 64, 129, 300])] * draw.choice([0, 1, 1, 1, 1])
    limits = torch.finfo(dtype)
    size = draw.choice([0, limits.tiny / 8, 1e-3, 1, 1, limits.max])
    tensor = ((torch.rand(shape[::-1], dtype=torch.float64) * 2 - 1) * size).to(dtype)
    return tensor.permute(*reversed(range(len(shape)))) if shape else tensor  # not contiguous


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CODECS)
def test_any_tensor_comes_back_within_its_formats_error(name, dtype):
    (bits, share), draw = CODECS[name], random.Random(name)
    torch.manual_seed(0)
    for _ in range(80):
        tensor, group_size = random_tensor(draw, dtype), draw.choice([1, 7, 32, 128, None])
        quantized = qtool.quantize_tensor(tensor, name, group_size=group_size)
        back = quantized.dequantize()
        assert (back.shape, back.dtype) == (tensor.shape, dtype)
        assert back.isfinite().all()
        assert quantized.codes.shape[-1] == math.ceil(math.prod(tensor.shape[-1:]) * bits / 8)
        assert not back[tensor == 0].any()
        if tensor.numel():
            limits = torch.finfo(dtype)
            bound = float(tensor.abs().max()) * (share + limits.eps) + limits.tiny * limits.eps + 1e-37
            assert (back.double() - tensor.double()).abs().max() <= bound
        if tensor.dim() and len(tensor):
            rows = [draw.randrange(-len(tensor), len(tensor)) for _ in range(draw.randrange(4))]
            assert torch.equal(quantized.dequantize(rows=rows), back[rows])


@pytest.mark.parametrize("quantize", [qtool.quantize_tensor, qtool.quantize_4bit])
@pytest.mark.parametrize(("value", "name"), [(math.nan, "NaN"), (math.inf, "inf"), (-math.inf, "inf")])
def test_nan_and_inf_are_refused_by_name(quantize, value, name):
    tensor = torch.zeros(3, 64)
    tensor[2, 5] = value
    with pytest.raises(qtool.InputError, match=rf"holds {name} .*\[2, 5\]"):
        quantize(tensor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4), "fp7"), "Did you mean"),
        ((torch.ones(4), "fp8", 0), "group_size"),
        ((torch.ones(4).int(),), "int32"),
        (([1.0],), "list"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize_tensor(*arguments)


def fields(packed, state):
    tensors = {"packed": packed, "absmax": state.absmax, "code": state.code}
    settings = [tuple(state.shape), state.dtype, state.blocksize, state.quant_type, state.nested]
    if state.nested:
        tensors |= {"offset": state.offset, "absmax2": state.state2.absmax, "code2": state.state2.code}
        settings += [state.state2.blocksize, state.state2.dtype]
    return tensors, settings


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("blocksize", [32, 64, 128, 256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("shape", [(1,), (7, 9), (129, 257), (3, 5, 64), (256, 256)])
def test_quantize_4bit_is_bitsandbytes_result_on_meta_and_cpu(shape, blocksize, nested, recwarn):
    torch.manual_seed(0)
    tensor, options = torch.randn(shape).bfloat16(), {"blocksize": blocksize, "compress_statistics": nested}
    # Meta first: in bitsandbytes alone, that breaks every later double quantization.
    blank, blank_settings = fields(*qtool.quantize_4bit(tensor.to("meta"), **options))
    result = qtool.quantize_4bit(tensor, **options)
    warned = any(warning.category is qtool.QtoolWarning for warning in recwarn)
    ours, settings = fields(*result)
    theirs, their_settings = fields(*bnb.quantize_4bit(tensor, quant_type="nf4", **options))
    assert settings == blank_settings == their_settings
    for name, expected in theirs.items():
        assert torch.equal(ours[name], expected)
        assert (blank[name].shape, blank[name].dtype, blank[name].device.type) == (
            expected.shape,
            expected.dtype,
            "meta",
        )
    assert warned == (blocksize in {(3, 5, 64): (128, 256, 512), (256, 256): (512, 1024)}.get(shape, ()))
    if warned:  # take the warning's way round bitsandbytes' faulty kernel
        result = qtool.quantize_4bit(tensor.flatten(), **options)
    back = bnb.dequantize_4bit(*result).reshape(shape)
    assert (back - tensor).float().norm() <= 0.15 * tensor.float().norm()


def test_meta_tensors_allocate_nothing():
    terabytes = torch.empty(2**20, 2**21, device="meta")
    assert qtool.quantize_4bit(terabytes, compress_statistics=True)[0].shape == (2**40, 1)
    assert qtool.quantize_tensor(terabytes, "fp6").dequantize(rows=[0]).is_meta
