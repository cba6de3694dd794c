"""Writes and reads compressed-tensors, the layout that transformers and vLLM share."""
