"""Writes and reads the on-disk layouts of quantized models, and knows what their loaders accept."""
