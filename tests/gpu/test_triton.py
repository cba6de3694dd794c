"""The Triton kernel against its torch twin: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from qtool.methods.gptq import factorize
from qtool.numeric import level_rounding
from qtool.numeric.catalog import named_format


def compare(name, rows, width, device):
    from qtool.numeric import triton_kernels

    torch.manual_seed(0)
    format, weight, inputs = named_format(name), torch.randn(rows, width), torch.randn(64, width)
    grid = (part.expand(rows, width) for part in format.scales_and_offsets(format.fit(weight), rows))
    given = [
        tensor.to(device)
        for tensor in (
            factorize(inputs.T @ inputs, 0.05).lower.inverse().flip(0, 1).triu(),
            *grid,
            format.sorted_levels,
        )
    ]
    found, expected = weight.to(device, copy=True), weight.to(device, copy=True)
    triton_kernels.round_panel(found, *given, level_rounding.midpoints(given[-1]))
    level_rounding.round_panel_in_torch(expected, *given)
    assert torch.equal(found, expected)


def test_the_column_loop_equals_its_torch_twin():
    pytest.importorskip("triton")
    # In a process of its own, since the interpreter is chosen when the kernel is defined.
    interpret = str(int(not torch.cuda.is_available()))
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": interpret}, check=True)


if __name__ == "__main__":
    for case in (("int4", 19, 40), ("nf4", 16, 32), ("fp8", 3, 17), ("int2", 1, 1)):
        compare(*case, "cuda" if torch.cuda.is_available() else "cpu")
