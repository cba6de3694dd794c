"""Reads already quantized checkpoints, and presents each as a float checkpoint."""
