"""Provides PyTorch modules that compute from packed quantized weights."""
