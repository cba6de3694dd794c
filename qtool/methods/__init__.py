"""Quantization algorithms. They know no architecture and no file."""
