"""Runs many quantization jobs from one file, on this machine or on a Ray cluster."""
