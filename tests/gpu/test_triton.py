"""The Triton kernels against the CPU's: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from qtool.methods.cholesky import factorize
from qtool.methods.gptq.algorithm import round_matrix
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.low_rank import factorize_low_rank
from qtool.numeric.affine import Affine
from qtool.numeric.catalog import named_format
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.kernels import fusing
from qtool.numeric.packing import pack_bits

CASES = [
    (named_format("int4", group_size=16, scale_dtype=torch.bfloat16), 3, 40),
    (named_format("int8", symmetric=True, scale_dtype=torch.float16), 3, 21),
    (named_format("nf4"), 3, 16),
    (named_format("fp12"), 3, 7),
    (named_format("int2"), 1, 1),
    (Affine.of(4, 32, torch.bfloat16), 2, 64),
    *((GGML_TYPES[name], 3, 64) for name in ("Q4_0", "Q4_1", "IQ4_NL")),
]
SUPERBLOCK_CASES = [(GGML_TYPES[name], 1, 256) for name in ("Q3_K", "Q4_K", "IQ3_XXS", "IQ2_XS", "IQ2_S", "IQ1_S")]
SLOW_WITHOUT_A_GPU = [] if torch.cuda.is_available() else [pytest.mark.slow]
KERNELS = {"round_levels", "round_runs", "search_ranges", "pack_bits"}


def moved(factor, device):
    return replace(factor, **{name: each.to(device) for name, each in vars(factor).items() if torch.is_tensor(each)})


def rounded(format, rows, width, device, low_rank=False):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, width) * torch.logspace(0, -5 if format.scale_search else -7, rows)[:, None], torch.randn(64, width)
    weight[1:2] = 0
    factor = factorize(inputs.T @ inputs, 0.05, [format])
    if low_rank:
        factor = factorize_low_rank(torch.ones(1, width), inputs.T[None, :, :4], [0.1], [format])
    found = round_matrix(weight.to(device), moved(factor, device), format)
    return found.grid, pack_bits(found.codes, format.code_bits)


def rounded_stack(device):
    """Two matrices by YAQA, so that the kernel gets some of the rows of a stack."""
    torch.manual_seed(0)
    weights, inputs, format = torch.randn(2, 2, 64), torch.randn(2, 99, 64), GGML_TYPES["Q4_0"]
    factors = factorize(inputs.mT @ inputs, 0.05, [format]), factorize(torch.ones(2, 2), 0.05)
    found = round_yaqa(weights.to(device), *(moved(each, device) for each in factors), [format] * 2)
    return [each.codes for each in found]


def compare(with_superblocks):
    """Each kernel's first call is held to its twin. The second is the kernel's alone."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = [partial(rounded, *case) for case in (SUPERBLOCK_CASES if with_superblocks else CASES)]
    cases += [] if with_superblocks else [partial(rounded, *CASES[-2], low_rank=True), rounded_stack]
    expected = [case("cpu") for case in cases]
    fusing.is_fused, fusing.takes_triton = lambda tensor: False, lambda tensor: True
    used = set()
    for case, by_numba in zip(cases, expected, strict=True):
        fusing._is_sound.clear()
        found = case(device)
        assert fusing._is_sound and all(fusing._is_sound.values()), (case, fusing._is_sound)
        used.update(kernel for kernel, *_ in fusing._is_sound)
        if device == "cpu":  # a GPU's products differ in their last bits
            torch.testing.assert_close(found, by_numba, atol=0, rtol=0)
    assert used == KERNELS - {"search_ranges" if with_superblocks else "round_runs"}


def compile_for(capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from qtool.numeric.kernels import in_triton as triton_kernels

    def compile_only(kernel, programs, *arguments):
        given = list(zip(kernel.params, arguments, strict=True))
        types = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given}
        constants = {each.name: value for each, value in given if each.is_constexpr}
        source = triton.compiler.ASTSource(kernel, types, constants)
        code = triton.compile(source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False}).asm
        assert code["cubin"] and "fma.rn.f32" not in code["ptx"]
        KERNELS.discard(kernel.__name__.lstrip("_"))

    def launching(kernel, twin, *arguments, outputs=1):
        fusing._by_triton(kernel, *arguments)
        return twin(*arguments)

    triton_kernels.launch, fusing.is_fused, fusing.on_a_gpu = compile_only, lambda tensor: False, launching
    rounded(named_format("int4", group_size=128, scale_dtype=torch.bfloat16), 32, 128, "cpu")
    for case in (*SUPERBLOCK_CASES, (Affine.of(4, 128, torch.bfloat16), 2, 128), CASES[-1]):
        rounded(*case, "cpu")
    rounded(*SUPERBLOCK_CASES[1], "cpu", low_rank=True)
    assert not KERNELS


def in_a_process(*arguments, **variables):
    """Whether Triton interprets a kernel is settled when the kernel is defined."""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__, *arguments], env=os.environ | variables, check=True)


@pytest.mark.parametrize("cases", ["short", pytest.param("superblocks", marks=SLOW_WITHOUT_A_GPU)])
def test_the_kernels_give_the_bits_of_the_cpu_s(cases):
    in_a_process(cases, TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_kernels_compile_for_a_card(capability, tmp_path):
    in_a_process(capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("fault", [lambda kernel, codes, bits: codes + 1, lambda *given: 1 / 0])
def test_a_kernel_that_fails_or_differs_gives_way_to_torch_and_says_so(fault, monkeypatch):
    codes, calls = torch.tensor([[1, 2]], dtype=torch.uint8), []
    monkeypatch.setattr(fusing, "_is_sound", {})
    monkeypatch.setattr(fusing, "takes_triton", lambda tensor: True)
    monkeypatch.setattr(fusing, "_by_triton", lambda *given: calls.append(1) or fault(*given))
    monkeypatch.setattr(fusing, "announce", calls.append)
    assert [pack_bits(codes, 4).item() for _ in range(2)] == [0x21, 0x21]
    assert len(calls) == 2 and "pack_bits is not used" in calls[1]


def test_each_variant_of_a_kernel_is_checked(monkeypatch):
    codes = torch.tensor([[1, 2]], dtype=torch.uint8)
    monkeypatch.setattr(fusing, "_is_sound", {})
    monkeypatch.setattr(fusing, "takes_triton", lambda tensor: True)
    monkeypatch.setattr(fusing, "_by_triton", lambda *given: torch.tensor([[0x21]], dtype=torch.uint8))  # right at 4
    assert [pack_bits(codes, bits).item() for bits in (4, 3, 3)] == [0x21, 0x11, 0x11]


if __name__ == "__main__":
    compile_for(int(sys.argv[1])) if sys.argv[1].isdigit() else compare(sys.argv[1] == "superblocks")
