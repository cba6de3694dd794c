"""Runs calibration data through a block, in float and through the rounded layers, to supply statistics."""
