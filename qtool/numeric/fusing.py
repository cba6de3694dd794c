"""The one way to the CPU kernels. They are imported when one runs: numba is slow to load, and a plan needs none."""

import torch
from torch import Tensor


def is_fused(tensor: Tensor) -> bool:
    """Whether a compiled kernel takes the place of its torch twin."""
    return tensor.is_cpu and tensor.dtype == torch.float32


def fused(kernel: str, result: Tensor, *arguments: object) -> Tensor:
    """`result`, filled by one of the CPU kernels."""
    from qtool.numeric import kernels

    kernels.launch(getattr(kernels, kernel), *arguments, result)
    return result


def peaks_of(groups: Tensor) -> Tensor:
    """The largest magnitude in each of [rows, groups, width]."""
    return (
        fused("find_peaks", groups.new_empty(groups.shape[:2]), groups) if is_fused(groups) else groups.abs().amax(-1)
    )
