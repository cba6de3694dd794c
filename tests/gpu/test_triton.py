"""The Triton kernels against the CPU's: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from qtool.methods import cholesky
from qtool.methods.cholesky import factorize
from qtool.methods.gptq import algorithm
from qtool.methods.gptq.algorithm import round_matrix
from qtool.numeric.catalog import named_format
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.kernels import fusing
from qtool.numeric.packing import pack_bits

CASES = [
    (named_format("int4", group_size=16, scale_dtype=torch.bfloat16), 19, 40),
    (named_format("int8", symmetric=True, scale_dtype=torch.float16), 9, 21),
    (named_format("int3", group_size=8), 5, 17),
    (named_format("nf4"), 16, 16),
    (named_format("fp12"), 3, 7),
    (named_format("int2"), 1, 1),
    (GGML_TYPES["Q4_0"], 2, 32),
]
KERNELS = {"round_columns", "weigh_choices", "search_ranges", "pack_bits"}


def rounded(format, rows, width, device):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, width) * torch.logspace(0, -7, rows)[:, None], torch.randn(64, width)
    weight[1:2] = 0
    factor = factorize(inputs.T @ inputs, 0.05, [format])
    moved = replace(factor, **{part: getattr(factor, part).to(device) for part in ("order", "lower", "pivots")})
    found = round_matrix(weight.to(device), moved, format)
    return found.grid, pack_bits(found.codes, format.bits)


def rounded_stack(device):
    """Two matrices, in panels that start within a block."""
    torch.manual_seed(0)
    weights, inputs, format = torch.randn(2, 3, 21), torch.randn(2, 64, 21), named_format("int4", group_size=8)
    algorithm.BLOCK, algorithm.PANEL = 8, 4
    found = algorithm.round_gptq(weights.to(device), factorize((inputs.mT @ inputs).to(device), 0.05), [format] * 2)
    algorithm.BLOCK, algorithm.PANEL = cholesky.BLOCK, cholesky.PANEL
    return [each.codes for each in found]


def compare():
    """Each kernel's first call is held to its torch twin. The second is the kernel's alone."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = [*(partial(rounded, *case) for case in CASES), rounded_stack]
    expected = [case("cpu") for case in cases]
    fusing.is_fused, fusing.takes_triton = lambda tensor: False, lambda tensor: True
    for case, by_numba in zip(cases, expected, strict=True):
        fusing._is_sound.clear()
        found = case(device)
        assert fusing._is_sound and all(fusing._is_sound.values()), (case, fusing._is_sound)
        KERNELS.difference_update(kernel for kernel, *_ in fusing._is_sound)
        if device == "cpu":  # a GPU's products differ in their last bits
            torch.testing.assert_close(found, by_numba, atol=0, rtol=0)
    assert not KERNELS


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

    def launching(kernel, twin, *arguments):
        getattr(triton_kernels, kernel)(*arguments)
        return twin(*arguments)

    triton_kernels.launch, fusing.is_fused, fusing.on_a_gpu = compile_only, lambda tensor: False, launching
    rounded(named_format("int4", group_size=128, scale_dtype=torch.bfloat16), 32, 128, "cpu")
    rounded(*CASES[-1], "cpu")
    algorithm.PANEL = algorithm.BLOCK  # as on a card
    rounded(named_format("int4", group_size=128), 4, 512, "cpu")
    assert not KERNELS


def in_a_process(*arguments, **variables):
    """Whether Triton interprets a kernel is settled when the kernel is defined."""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__, *arguments], env=os.environ | variables, check=True)


def test_the_kernels_give_the_bits_of_the_cpu_s():
    in_a_process(TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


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
    compile_for(int(sys.argv[1])) if sys.argv[1:] else compare()
