"""Quantizes, compares and shards PyTorch modules that are already in memory."""
