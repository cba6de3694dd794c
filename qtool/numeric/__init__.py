"""Quantized number formats, bit packing, and their kernels."""
