"""Quantized and renamed checkpoints, each read as the float one that it stands for."""
