"""Numba and Triton kernels, each with an equivalent function in plain torch."""
