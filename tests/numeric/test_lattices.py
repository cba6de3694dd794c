"""The lattice types, against a search of every run that the gguf package's tables allow."""

import itertools

import gguf
import pytest
import torch

from qtool.methods.cholesky import factorize
from qtool.methods.gptq.algorithm import round_matrix
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.nearest import round_nearest
from qtool.numeric.ggml_types import GGML_TYPES, IQUANT_TYPES
from qtool.numeric.packed import Packed
from qtool.numeric.reordered import Reordered
from qtool.outputs.gguf.block_bytes import pack_blocks

NAMES = [format.name for format in IQUANT_TYPES]
UNITS = {"IQ2_XXS": 8, "IQ2_XS": 8, "IQ2_S": 8, "IQ3_XXS": 4, "IQ3_S": 1}


def in_the_file(quantized):
    kind = gguf.GGMLQuantizationType[quantized.format.name]
    return torch.from_numpy(gguf.dequantize(pack_blocks(quantized).numpy(), kind))


def least_error(name, run):
    """Of one run, in units of its scale."""
    (codec := getattr(gguf.quants, name)).init_grid()
    table = torch.tensor(codec.grid[0, 0])
    if name.startswith("IQ1"):
        shifts = (0.125, -0.125) if name == "IQ1_M" else (0,)
        return min((run - table - shift).square().sum(1).min() for shift in shifts)
    signs = torch.tensor(list(itertools.product((1, -1), repeat=8)))
    signs = signs if name.endswith("_S") else signs[signs.prod(1) > 0]
    parts = (run * signs).view(len(signs), -1, 1, table.shape[1])
    return (parts - table / UNITS[name]).square().sum(3).amin(2).sum(1).min()


def layer(seed, rows=16):
    generator = torch.Generator().manual_seed(seed)
    weight, inputs = (torch.randn(count, 256, generator=generator) for count in (rows, 1024))
    inputs += inputs[:, :16] @ torch.randn(16, 256, generator=generator)
    return weight, inputs * torch.randn(256, generator=generator).mul(0.5).exp()


@pytest.mark.parametrize("name", NAMES)
def test_each_run_gets_the_nearest_of_all_that_the_type_holds(name):
    weight, format = layer(0, rows=1)[0], GGML_TYPES[name]
    quantized = format.quantize(weight)
    scales, offsets = (
        each.repeat_interleave(format.group_size, 1) for each in format.scales_and_offsets(quantized.grid, 1)
    )
    runs, stored = (((each - offsets) / scales).view(-1, 8) for each in (weight, in_the_file(quantized)))
    least = torch.stack([least_error(name, run) for run in runs])
    torch.testing.assert_close((runs - stored).square().sum(1), least, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_compensation_halves_the_output_s_error(name, seed):
    (weight, inputs), format = layer(seed), GGML_TYPES[name]
    factor = factorize(inputs.T @ inputs, 0.01, [format])

    def output_error(quantized):
        return float(((in_the_file(quantized) - weight) @ inputs.T).square().sum())

    fused = round_matrix(weight, factor, format)
    assert output_error(fused) < 0.5 * output_error(format.quantize(weight))
    assert torch.equal(Packed.of(fused).decode(), in_the_file(fused))


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XS", "Q3_K"])
def test_columns_that_the_file_reorders_are_rounded_as_well_as_any(name):
    (weight, inputs), plain = layer(2, rows=32), GGML_TYPES[name]
    weight[:, :64] *= 3  # so that a scale in the wrong group would show
    order = torch.arange(256).view(4, 64)[[2, 0, 3, 1]].flatten()
    outputs, errors = factorize(torch.eye(32), 0.01), []
    for format, columns in ((plain, torch.arange(256)), (Reordered.of(plain, order), order)):
        (rounded,) = round_yaqa(weight[None], factorize(inputs.T @ inputs, 0.01, [format]), outputs, [format])
        errors.append(((in_the_file(rounded) - weight[:, columns]) @ inputs[:, columns].T).square().sum())
    assert errors[1] < 1.05 * errors[0]


@pytest.mark.parametrize("name", NAMES)
def test_statistics_lower_the_error_of_rounding_to_nearest(name):
    weight = torch.randn(32, 256)
    inputs = torch.randn(1024, 256) * torch.randn(256).mul(0.3).exp()
    blind, informed = (
        ((in_the_file(round_nearest(weight, hessian, GGML_TYPES[name])) - weight) @ inputs.T).norm()
        for hessian in (None, inputs.T @ inputs)
    )
    assert informed < blind
