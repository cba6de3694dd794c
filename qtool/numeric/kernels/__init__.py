"""Compiled kernels, each the twin of a function in torch."""
