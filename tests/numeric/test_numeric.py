import os
import subprocess
import sys

import bitsandbytes.functional as bnb
import ml_dtypes
import numpy as np
import pytest
import torch

from qtool.methods.cholesky import LEAST_DAMPING
from qtool.numeric.catalog import FORMATS, named_format
from qtool.numeric.minifloat import FP4, FP8
from qtool.numeric.packing import pack_bits, pack_words, unpack_bits, unpack_words
from qtool.numeric.products import Gram, attention, linear

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def awkward_matrix(seed, columns=96):
    """Heavy tails over many magnitudes, with rows of zeros, of a constant, of one sign, and of next to nothing."""
    torch.manual_seed(seed)
    weight = torch.randn(40, columns) * torch.randn(40, columns).exp() * torch.logspace(-9, 3, 40)[:, None]
    weight[0], weight[1], weight[2], weight[3], weight[4] = 0, 0.37, -weight[20].abs(), 1e-9, 1e-42
    return weight


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8, 12])
@pytest.mark.parametrize("columns", [1, 7, 32, 45])
def test_packing_is_one_little_endian_integer_a_row(bits, columns):
    torch.manual_seed(bits * columns)
    codes = torch.randint(2**bits, (3, columns)).to(torch.uint8 if bits <= 8 else torch.int16)
    for pack, unpack in ((pack_bits, unpack_bits), (pack_words, unpack_words)):
        packed = pack(codes, bits)
        for row, stream in zip(codes.tolist(), packed, strict=True):
            assert int.from_bytes(stream.numpy().tobytes(), "little") == sum(c << bits * i for i, c in enumerate(row))
        assert torch.equal(unpack(packed, bits, columns), codes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", ["int4", "int8"])
def test_fused_kernels_equal_their_torch_twins(name, symmetric, dtype, monkeypatch, two_threads):
    format = named_format(name, group_size=40, symmetric=symmetric, scale_dtype=dtype)

    def results():
        for seed in range(4):
            weight = awkward_matrix(seed)
            for importance in (None, torch.rand(96) ** 8):
                grid = format.fit(weight, importance)
                yield from (*grid.values(), format.residual(weight, grid))

    fused = list(results())
    monkeypatch.setattr("qtool.numeric.kernels.fusing.is_fused", lambda tensor: False)
    assert all(torch.equal(a, b) for a, b in zip(fused, results(), strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*FORMATS, "fp8-block"])
def test_fused_encoding_in_bands_equals_torch_on_the_whole_matrix(name, dtype, monkeypatch, two_threads):
    grouping = (
        {"group_size": 40, "group_rows": 3} if name == "fp8-block" else {} if "row" in name else {"group_size": 40}
    )
    format = named_format(name.removesuffix("-block"), **grouping)
    weights = [awkward_matrix(seed).clamp(-1e4, 1e4).to(dtype) for seed in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr("qtool.numeric.format._BAND_WEIGHTS", 500)
        banded = [format.quantize(weight) for weight in weights]
    monkeypatch.setattr("qtool.numeric.kernels.fusing.is_fused", lambda tensor: False)
    for found, expected in zip(banded, map(format.quantize, weights), strict=True):
        torch.testing.assert_close((found.codes, found.grid), (expected.codes, expected.grid), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "most"), [("int4", 0.95), ("int8", 0.98)])
def test_the_range_search_beats_min_max(name, most):
    torch.manual_seed(0)
    weight, format = torch.randn(256, 64), named_format(name, group_size=64)
    scales = (weight.amax(1) - weight.amin(1)) / format.top
    zeros = (-weight.amin(1) / scales).round().int()
    plain = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, 0, format.top)
    assert (format.quantize(weight).decode() - weight).square().sum() < most * (plain - weight).square().sum()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("row-")])
def test_degenerate_groups_stay_finite_and_zeros_stay_zero(name, dtype):
    weight = awkward_matrix(0, columns=100)
    quantized = named_format(name, group_size=32, scale_dtype=dtype).quantize(weight)
    decoded = quantized.decode()
    assert decoded.isfinite().all()
    assert quantized.grid["scales"].isfinite().all()
    assert not decoded[0].any()
    if not quantized.format.shares_a_scale:  # or else the other rows' huge values decide
        assert torch.allclose(decoded[1], weight[1], rtol=0.02)


@pytest.mark.parametrize(("name", "oracle"), [("fp8", ml_dtypes.float8_e4m3fn), ("fp6", ml_dtypes.float6_e3m2fn)])
def test_every_code_and_tie_is_that_of_ml_dtypes(name, oracle):
    format, unit = named_format(name), {"scales": torch.ones(1, 1)}
    codes = np.arange(2**format.bits).astype(np.uint8)
    values = codes.view(oracle).astype(np.float32)
    np.testing.assert_array_equal(format.decode(torch.from_numpy(codes)[None], unit)[0], values)
    grid = np.unique(values[np.isfinite(values)])
    ties = (grid[1:] + grid[:-1]) / 2
    inputs = np.concatenate([grid, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    np.testing.assert_array_equal(
        format.encode(torch.from_numpy(inputs)[None], unit)[0], inputs.astype(oracle).view(np.uint8)
    )


def test_nf4_has_the_levels_of_bitsandbytes():
    assert torch.equal(FORMATS["nf4"].table("cpu"), bnb.get_4bit_type("nf4", device="cpu"))


@pytest.mark.parametrize("panel", [256, 16])
def test_gram_matrices_of_bf16_rows_are_exact_to_fp32(panel, monkeypatch):
    monkeypatch.setattr("qtool.numeric.products._GRAM_PANEL", panel)
    torch.manual_seed(0)
    rows, gram = torch.randn(3, 200, 300).bfloat16(), Gram(300, torch.device("cpu"))
    for batch in rows:
        gram.add(batch)
    flat = rows.flatten(0, 1).double()
    torch.testing.assert_close(gram.total().double() / 600, flat.T @ flat / 600, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 4])
def test_large_bf16_batches_give_a_gram_matrix_that_the_least_damping_covers(count):
    """With correlated channels, a few of them huge."""
    rows = (torch.randn(count * 1024, 64) @ torch.randn(64, 1200) * torch.randn(1200).mul(2).exp()).bfloat16()
    gram = Gram(1200, torch.device("cpu"))
    for batch in rows.split(1024):
        gram.add(batch)
    exact = rows.double().T @ rows.double()
    sizes = exact.diagonal().sqrt()
    error = (gram.total() - exact) / sizes / sizes[:, None]
    assert error.abs().max() < 2**-8
    assert torch.linalg.matrix_norm(error, 2) < LEAST_DAMPING


@pytest.mark.parametrize("length", [1, 150, 300])
def test_causal_attention_in_bf16_has_torchs_gradients(length):
    parts = [torch.randn(2, heads, length, 16).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    options, direction = {"is_causal": True, "enable_gqa": True}, torch.randn(2, 6, length, 16)
    exact = torch.nn.functional.scaled_dot_product_attention(*(part.float() for part in parts), **options)
    expected, found = (torch.autograd.grad(each, parts, direction) for each in (exact, attention(*parts, **options)))
    for one, other in zip(expected, found, strict=True):
        assert (one - other).norm() <= 0.02 * one.norm() + 1e-4


def test_the_fast_product_takes_any_strides():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(7, 3, 10).transpose(0, 1)[..., ::2], torch.randn(5, 6).T, torch.randn(12)[::2]
    torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize(("kv_heads", "length", "options"), [(6, 64, {}), (2, 150, {"scale": 0.3}), (1, 1, {})])
def test_causal_attention_in_bf16_is_torchs(kv_heads, length, options):
    torch.manual_seed(0)
    shapes = (6, 16), (kv_heads, 16), (kv_heads, 8)
    parts = [torch.randn(2, length, *shape).bfloat16().transpose(1, 2) for shape in shapes]
    options = options | {"is_causal": True, "enable_gqa": True}
    expected = torch.nn.functional.scaled_dot_product_attention(*(part.float() for part in parts), **options)
    assert (attention(*parts, **options) - expected).norm() < 0.01 * expected.norm()


def test_the_first_kernel_leaves_torch_s_threads_as_they_were():
    program = (
        "import qtool, torch; torch.set_num_threads(1); "
        "qtool.quantize_tensor(torch.ones(4, 128), 'int4'); print(torch.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"


@pytest.mark.parametrize(("levels", "dtype"), [(FP4, "float4_e2m1fn"), (FP8, "float8_e4m3fn")])
def test_rounding_to_small_floats_is_that_of_ml_dtypes_fused_or_not(levels, dtype):
    import ml_dtypes

    values = levels.sorted_levels
    ties = (values[1:] + values[:-1]) / 2
    groups = torch.cat([values, ties, torch.randn(999) * torch.randn(999).mul(3).exp()]).view(1, 1, -1)
    expected = groups.clamp(-levels.largest, levels.largest).numpy().astype(getattr(ml_dtypes, dtype)).astype("float32")
    assert torch.equal(levels.nearest(groups), torch.from_numpy(expected))
    assert torch.equal(levels.rounded(groups * 4, torch.full((1, 1), 4.0)), 4 * torch.from_numpy(expected))
